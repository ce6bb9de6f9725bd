"""Training beside upstream Marin, in one run. docs/benchmarks.md has the method and the figures."""

import argparse
import json
import platform
import shlex
import shutil
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from huggingface_hub import hf_hub_download
from measure import Measurement, measure

from marin_assets.data.readers import read_documents

HERE = Path(__file__).parent.resolve()
CACHED_REPEATS = 3


def prepare(folder: Path, corpus_files: list[str]) -> tuple[Path, Path]:
    corpus, tokenizer = folder / "corpus.jsonl", folder / "gpt2"
    texts = (text for file in corpus_files for text in read_documents(file))
    corpus.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    tokenizer.mkdir()
    for name in ("config.json", "tokenizer.json"):
        shutil.copy(hf_hub_download("openai-community/gpt2", name), tokenizer)
    return corpus, tokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", nargs="+", help="Parquet, JSONL or text files with at least 1,000 documents")
    parser.add_argument("--peer", required=True, help="upstream Marin, called as PEER nano|30m CORPUS.jsonl PREFIX")
    parser.add_argument("--rounds", type=int, default=1, help="report the median of this many rounds")
    arguments = parser.parse_args()
    program, *options = shlex.split(arguments.peer)
    peer = [str(Path(shutil.which(program) or program).absolute()), *options]
    results: dict[tuple[str, str], list[Measurement]] = {}

    with tempfile.TemporaryDirectory() as temporary:
        corpus, tokenizer = prepare(Path(temporary), arguments.corpus)

        def run(side: str, work: str, folder: Path) -> Measurement:
            if side == "marin":
                return measure([*peer, work, corpus, folder / "store"], folder)
            environment = {"MARIN_PREFIX": "store", "DAGSTER_HOME": str(folder / "dagster"), "JAX_PLATFORMS": "cpu"}
            return measure([sys.executable, HERE / "ours.py", work, corpus, tokenizer], folder, environment)

        for _ in range(arguments.rounds):
            for work in ("nano", "30m"):
                for side in ("ours", "marin"):
                    folder = Path(tempfile.mkdtemp(dir=temporary))
                    for label in [work, *["cached"] * (CACHED_REPEATS if work == "nano" else 0)]:
                        results.setdefault((label, side), []).append(result := run(side, work, folder))
                        print(label, side, result, file=sys.stderr)
                    shutil.rmtree(folder)

    def row(title: str, label: str, figure: Callable[[Measurement], float], digits: int = 0) -> None:
        ours, marin = (statistics.median(map(figure, results[label, side])) for side in ("ours", "marin"))
        print(f"| {title} | {ours:,.{digits}f} | {marin:,.{digits}f} | {ours / marin:.2f} |")

    print(f"Python {platform.python_version()}\n\n| Work | marin-assets | Marin | Ratio |\n|---|---|---|---|")
    for work in ("nano", "30m"):
        row(f"`llama_{work}`, tokens/s", work, lambda result: result.figures["tokens_per_second"])
        row(f"`llama_{work}`, peak MB", work, lambda result: result.peak_mb)
    row("Tutorial from cold, seconds", "nano", lambda result: result.seconds, 1)
    row("The same, all cached, seconds", "cached", lambda result: result.seconds, 1)


if __name__ == "__main__":
    main()
