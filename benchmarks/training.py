"""Training beside upstream Marin and PyTorch, in one run. docs/benchmarks.md has the method."""

import argparse
import json
import os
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

from marin_assets import llama_30m
from marin_assets.data.readers import read_documents
from marin_assets.lm.estimates import training_flops_per_token

HERE = Path(__file__).parent.resolve()
CACHED_REPEATS = 3
GPT2_VOCAB_SIZE = 50_257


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
    parser.add_argument("--torch-python", default=sys.executable, help="a Python with torch and transformers")
    parser.add_argument("--rounds", type=int, default=1, help="report the median of this many rounds")
    arguments = parser.parse_args()
    program, *options = shlex.split(arguments.peer)
    peer = [str(Path(shutil.which(program) or program).absolute()), *options]
    results: dict[tuple[str, str], list[Measurement]] = {}
    peaks: list[float] = []

    with tempfile.TemporaryDirectory() as temporary:
        corpus, tokenizer = prepare(Path(temporary), arguments.corpus)

        def run(side: str, work: str, folder: Path) -> Measurement:
            if side == "marin":
                return measure([*peer, work, corpus, folder / "store"], folder)
            if side == "torch":
                return measure(
                    [os.path.abspath(arguments.torch_python), HERE / "pytorch.py", work, corpus, tokenizer], folder
                )
            # An empty compilation cache, so that a cold run is cold.
            environment = {
                "XDG_CACHE_HOME": str(folder / "cache"),
                "MARIN_PREFIX": "store",
                "DAGSTER_HOME": str(folder / "dagster"),
                "JAX_PLATFORMS": "cpu",
            }
            return measure([sys.executable, HERE / "ours.py", work, corpus, tokenizer], folder, environment)

        for _ in range(arguments.rounds):
            for work in ("nano", "30m"):
                for side in ("ours", "marin", "torch"):
                    peaks.append(measure([sys.executable, HERE / "peak.py"], HERE).figures["flops"])
                    folder = Path(tempfile.mkdtemp(dir=temporary))
                    for label in [work, *["cached"] * (CACHED_REPEATS if work == "nano" and side != "torch" else 0)]:
                        results.setdefault((label, side), []).append(result := run(side, work, folder))
                        print(label, side, result, file=sys.stderr)
                    shutil.rmtree(folder)

    report(results, max(peaks))


def report(results: dict[tuple[str, str], list[Measurement]], peak: float) -> None:
    def median(label: str, side: str, figure: Callable[[Measurement], float]) -> float:
        return statistics.median(map(figure, results[label, side]))

    def speed(result: Measurement) -> float:
        return result.figures["tokens_per_second"]

    def row(title: str, label: str, figure: Callable[[Measurement], float], with_torch: bool = True) -> None:
        ours, *peers = (median(label, side, figure) for side in ("ours", "marin", "torch")[: 2 + with_torch])
        cells = [f"{value:,.{0 if with_torch else 1}f}" for value in (ours, *peers)] + [""] * (not with_torch)
        print(f"| {title} | {' | '.join(cells)} | {ours / (max if figure is speed else min)(peers):.2f} |")

    print(f"Python {platform.python_version()}\n")
    print("| Work | marin-assets | Marin | PyTorch | Ratio to the better peer |\n|---|---|---|---|---|")
    for work in ("nano", "30m"):
        row(f"`llama_{work}`, tokens/s", work, speed)
        row(f"`llama_{work}`, peak MB", work, lambda result: result.peak_mb)
    row("Tutorial from cold, seconds", "nano", lambda result: result.seconds, with_torch=False)
    row("The same, all cached, seconds", "cached", lambda result: result.seconds, with_torch=False)
    flops = median("30m", "ours", speed) * training_flops_per_token(llama_30m, GPT2_VOCAB_SIZE, llama_30m.max_seq_len)
    print(f"\n`llama_30m` reaches {flops / 1e9:.0f} GFLOP/s, {flops / peak:.0%} of the peak of {peak / 1e9:.0f}.")
    shares = (median(work, "ours", lambda result: result.figures["loading_share"]) for work in ("nano", "30m"))
    print("Waiting for data takes {:.2%} of a step of `llama_nano` and {:.2%} of one of `llama_30m`.".format(*shares))


if __name__ == "__main__":
    main()
