"""Training beside upstream Marin, and PyTorch if asked, in one run. docs/benchmarks.md has the method."""

import argparse
import itertools
import json
import operator
import os
import shlex
import shutil
import statistics
import subprocess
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
GPT2_VOCAB_SIZE = 50_257

Results = dict[tuple[str, str], list[Measurement]]
"""By work and side, one for each round."""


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
    parser.add_argument("--python", action="append", help="one that has marin-assets; each is a side of its own")
    parser.add_argument("--torch-python", help="a Python with torch and transformers, for a second peer")
    parser.add_argument("--rounds", type=int, default=3, help="report the median of this many rounds")
    arguments = parser.parse_args()
    program, *options = shlex.split(arguments.peer)
    peer = [str(Path(shutil.which(program) or program).absolute()), *options]
    pythons = {version_of(python): os.path.abspath(python) for python in arguments.python or [sys.executable]}
    sides = [*pythons, "Marin", *["PyTorch"] * bool(arguments.torch_python)]
    results: Results = {}
    peaks: list[float] = []

    with tempfile.TemporaryDirectory() as temporary:
        corpus, tokenizer = prepare(Path(temporary), arguments.corpus)

        def run(side: str, work: str, folder: Path) -> Measurement:
            if side == "Marin":
                return measure([*peer, work, corpus, folder / "store"], folder)
            if side == "PyTorch":
                return measure(
                    [os.path.abspath(arguments.torch_python), HERE / "pytorch.py", work, corpus, tokenizer], folder
                )
            # With an empty cache, a cold run also compiles its steps and our kernels.
            environment = {
                "XDG_CACHE_HOME": str(folder / "cache"),
                "MARIN_PREFIX": "store",
                "DAGSTER_HOME": str(folder / "dagster"),
                "JAX_PLATFORMS": "cpu",
            }
            return measure([pythons[side], HERE / "ours.py", work, corpus, tokenizer], folder, environment)

        for _, work in itertools.product(range(arguments.rounds), ("nano", "30m")):
            peaks.append(measure([sys.executable, HERE / "peak.py"], HERE).figures["flops"])
            for side in sides:
                folder = Path(tempfile.mkdtemp(dir=temporary))
                for label in [work, *["cached"] * (work == "nano" and side != "PyTorch")]:
                    results.setdefault((label, side), []).append(result := run(side, work, folder))
                    print(label, side, result, file=sys.stderr, flush=True)
                shutil.rmtree(folder)

    report(results, sides, list(pythons), max(peaks))


def version_of(python: str) -> str:
    return subprocess.run([python, "--version"], check=True, capture_output=True, text=True).stdout.strip()


def report(results: Results, sides: list[str], ours: list[str], peak: float) -> None:
    """Each cell has the median, and the median of the rounds' ratios to Marin."""

    def speed(result: Measurement) -> float:
        return result.figures["tokens_per_second"]

    def cell(label: str, side: str, figure: Callable[[Measurement], float]) -> str:
        if (label, side) not in results:
            return ""
        values, marins = (list(map(figure, results[label, each])) for each in (side, "Marin"))
        median, ratio = statistics.median(values), statistics.median(map(operator.truediv, values, marins))
        return f"{median:,.{int(median < 200)}f}" + ("" if side == "Marin" else f" ({ratio:.2f})")

    def row(title: str, label: str, figure: Callable[[Measurement], float]) -> None:
        print(f"| {title} | {' | '.join(cell(label, side, figure) for side in sides)} |")

    print(f"| Work | {' | '.join(sides)} |\n|" + "---|" * (len(sides) + 1))
    for work in ("nano", "30m"):
        row(f"`llama_{work}`, tokens/s", work, speed)
        row(f"`llama_{work}`, peak MB", work, lambda result: result.peak_mb)
    row("Tutorial from cold, seconds", "nano", lambda result: result.seconds)
    row("The same, all cached, seconds", "cached", lambda result: result.seconds)
    per_token = training_flops_per_token(llama_30m, GPT2_VOCAB_SIZE, llama_30m.max_seq_len)
    for side in ours:
        flops = statistics.median(map(speed, results["30m", side])) * per_token
        share = statistics.median(result.figures["loading_share"] for result in results["nano", side])
        print(f"\n{side}: `llama_30m` reaches {flops / 1e9:.0f} GFLOP/s, and XLA's best product {peak / 1e9:.0f}.")
        print(f"Waiting for data takes {share:.2%} of a step of `llama_nano`.")


if __name__ == "__main__":
    main()
