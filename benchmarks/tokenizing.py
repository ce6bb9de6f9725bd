"""Tokenizing with GPT-2's tokenizer beside upstream Marin and `datasets.map`, or with another beside `datasets.map`.

python benchmarks/tokenizing.py SMALL.jsonl LARGE.jsonl --peer COMMAND
python benchmarks/tokenizing.py SMALL.jsonl LARGE.jsonl --tokenizer HuggingFaceTB/SmolLM2-135M
"""

import argparse
import itertools
import json
import math
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from measure import Measurement, measure

SCRIPT = [sys.executable, Path(__file__).resolve()]


def _ours(corpus: Path, tokenizer: str, *, fast: bool) -> dict[str, Any]:
    from marin_assets.data import cache_writer
    from marin_assets.data.tokenizer import Tokenizer

    if not fast:
        cache_writer.FAST_FROM_BYTES = math.inf
    writer = cache_writer.CacheWriter("cache", Tokenizer.from_folder(tokenizer))
    assert not fast or writer.fast_encoder
    began = time.perf_counter()
    shards = writer.write_share({"train": {str(corpus): corpus.name}})["train"]
    return {"seconds": time.perf_counter() - began, "tokens": sum(shard["tokens"] for shard in shards)}


def _our_command(corpus: Path, tokenizer: Path, folder: Path) -> list[str | Path]:
    handle = f"tokenized('tokenized/corpus', {str(corpus)!r}, {str(tokenizer)!r}, '2026.06.28')"
    (folder / "corpus.py").write_text(f"from marin_assets import tokenized\nbuild = lambda: {handle}")
    return [Path(sys.executable).with_name("marin-assets"), "run", "corpus.py"]


def _datasets(corpus: Path, tokenizer: str, processes: int | None) -> dict[str, Any]:
    import datasets
    import pyarrow.compute
    import tokenizers

    backend = tokenizers.Tokenizer.from_file(f"{tokenizer}/tokenizer.json")
    eos = backend.token_to_id("<|endoftext|>")

    def encode(batch: dict[str, list[str]]) -> dict[str, Any]:
        backend.encode_special_tokens = True
        return {"input_ids": [[*each.ids, eos] for each in backend.encode_batch_fast(batch["text"])]}

    began = time.perf_counter()
    texts = datasets.Dataset.from_json(str(corpus), cache_dir="cache")
    ids = texts.map(encode, batched=True, remove_columns=texts.column_names, num_proc=processes)
    seconds = time.perf_counter() - began
    return {
        "seconds": seconds,
        "tokens": pyarrow.compute.list_value_length(ids.data["input_ids"]).to_numpy().sum().item(),
        "files": [each["filename"] for each in ids.cache_files],
    }


SIDES = {
    "fast": lambda *arguments: _ours(*arguments, fast=True),
    "fallback": lambda *arguments: _ours(*arguments, fast=False),
    "datasets": lambda *arguments: _datasets(*arguments, None),
    "datasets-2": lambda *arguments: _datasets(*arguments, 2),
}


def compare(small: Path, large: Path, peer: Path, folder: Path) -> None:
    from huggingface_hub import hf_hub_download

    for name in ("config.json", "tokenizer.json"):
        hf_hub_download("openai-community/gpt2", name, local_dir=folder / "gpt2")

    def run(side: str, corpus: Path) -> Measurement:
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            ours = _our_command(corpus, folder / "gpt2", Path(scratch))
            commands = {"marin": [peer, "tokenize", corpus, scratch], "command": ours}
            variables = {"MARIN_PREFIX": scratch, "DAGSTER_HOME": str(folder / "dagster"), "HF_HUB_OFFLINE": "1"}
            command = commands.get(side, [*SCRIPT, corpus, folder / "gpt2", "--side", side])
            result = measure(command, Path(scratch), variables)
            for record in Path(scratch).glob("tokenized/corpus/*/artifact.json") if side == "command" else ():
                result.figures["tokens"] = json.loads(record.read_text())["summary"]["train_tokens"]
            return result

    def median_seconds(side: str, corpus: Path) -> float:
        runs = [run(side, corpus) for _ in range(3)]
        counts.update(each.figures.get("tokens") for each in runs if side != "marin")
        return statistics.median(each.figures["seconds"] for each in runs)

    with small.open() as lines:
        (tiny := folder / "tiny.jsonl").write_text("".join(itertools.islice(lines, 1)))
    counts, megabytes = set(), small.stat().st_size / 1e6
    seconds = {side: median_seconds(side, small) for side in ("fast", "fallback", "datasets", "datasets-2", "marin")}
    assert len(counts) == 1, f"the sides count different tokens: {counts}"
    marin = megabytes / (seconds["marin"] - median_seconds("marin", tiny))
    mapped = megabytes / min(seconds["datasets"], seconds["datasets-2"])
    print("| Work | marin-assets | Marin | `datasets.map` | Times Marin | Times `datasets.map` |\n|" + "---|" * 6)
    for side in ("fast", "fallback"):
        _print_row(f"{megabytes:.0f} MB without start-up, {side} path, MB/s", megabytes / seconds[side], marin, mapped)

    before = run("command", small)
    ours = sorted((run("command", large) for _ in range(3)), key=lambda each: each.seconds)[1]
    sides = [ours, run("marin", large), run(min(("datasets", "datasets-2"), key=seconds.__getitem__), large)]
    assert ours.figures["tokens"] == sides[2].figures["tokens"]
    size = large.stat().st_size / 1e6
    _print_row(f"{size:.0f} MB as a whole process, MB/s", *(size / side.seconds for side in sides))
    _print_row("The same, peak MB", *(side.peak_mb for side in sides))
    print(f"Our whole process on the small corpus: {before.seconds:.1f} s, {before.peak_mb:,.0f} MB")


def compare_ids(small: Path, large: Path, repository: str, folder: Path) -> None:
    """Three pairs of whole processes, each of which must give the same ids."""
    from huggingface_hub import snapshot_download

    snapshot_download(repository, allow_patterns=["config.json", "*token*.json"], local_dir=folder / "tokenizer")
    variables = {"DAGSTER_HOME": str(folder / "dagster"), "HF_HUB_OFFLINE": "1"}

    def pair(corpus: Path, peer: str) -> tuple[Measurement, Measurement]:
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            commands = (
                _our_command(corpus, folder / "tokenizer", Path(scratch)),
                [*SCRIPT, corpus, folder / "tokenizer", "--side", peer],
            )
            ours, theirs = (measure(each, Path(scratch), variables | {"MARIN_PREFIX": scratch}) for each in commands)
            _check_ids(Path(scratch), theirs.figures["files"])
            return ours, theirs

    peer = min(("datasets", "datasets-2"), key=lambda side: pair(small, side)[1].seconds)
    pairs = sorted((pair(large, peer) for _ in range(3)), key=lambda sides: sides[1].seconds / sides[0].seconds)
    size = large.stat().st_size / 1e6
    print("| MB | marin-assets, MB/s | `datasets.map`, MB/s | Times `datasets.map` |\n|" + "---|" * 4)
    for ours, theirs in pairs:
        speeds = f"{size / ours.seconds:.1f} | {size / theirs.seconds:.1f}"
        print(f"| {size:.0f} | {speeds} | {theirs.seconds / ours.seconds:.1f} |")


def _check_ids(scratch: Path, files: list[str]) -> None:
    import datasets
    import numpy as np

    from marin_assets import TokenizedCache

    theirs = datasets.concatenate_datasets([datasets.Dataset.from_file(str(scratch / name)) for name in files])
    ours = TokenizedCache.open(scratch / "tokenized/corpus/2026.06.28")
    for number, (document, row) in enumerate(zip(ours, theirs.with_format("numpy"), strict=True)):
        assert np.array_equal(document, row["input_ids"]), f"document {number} has other ids"


def _print_row(label: str, ours: float, marin: float, mapped: float) -> None:
    print(
        f"| {label} | {ours:,.1f} | {marin:,.1f} | {mapped:,.1f} | {ours / marin:.2f} | {ours / mapped:.2f} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", type=lambda text: Path(text).resolve(), nargs=2, metavar="CORPUS")
    parser.add_argument("--peer", type=lambda text: Path(text).resolve(), help="Takes: tokenize CORPUS.jsonl PREFIX")
    parser.add_argument("--tokenizer", help="A Hub id, whose EOS is <|endoftext|> and which adds no BOS")
    parser.add_argument("--side", choices=SIDES, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side:
        print(json.dumps(SIDES[options.side](options.paths[0], str(options.paths[1]))))
        return
    if bool(options.peer) == bool(options.tokenizer):
        parser.error("give either --peer or --tokenizer")
    with tempfile.TemporaryDirectory() as folder:
        (compare if options.peer else compare_ids)(*options.paths, options.peer or options.tokenizer, Path(folder))


if __name__ == "__main__":
    main()
