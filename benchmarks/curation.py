"""MinHash deduplication beside datatrove, and how steps grow with their data.

python benchmarks/curation.py SMALL.jsonl LARGE.jsonl
"""

import argparse
import itertools
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from measure import Measurement, measure

FILES = 4
STEPS = ("normalize_text", "mask_pii", "split_documents", "deduplicate")


def _ours(step: str, corpus: Path) -> dict[str, Any]:
    import marin_assets

    (path,) = marin_assets.StepRunner().run([getattr(marin_assets, step)("result", corpus, "2026.06.28")])
    return json.loads(Path(path, "counts.json").read_text())


def _datatrove(corpus: Path) -> dict[str, Any]:
    """Its four stages, with its defaults."""
    import xxhash
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.dedup import minhash
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.writers import ParquetWriter

    # It passes strings, which xxhash 4 no longer takes.
    digest = xxhash.xxh64_intdigest
    xxhash.xxh64_intdigest = lambda text: digest(text.encode())
    stages = [
        (FILES, [JsonlReader(str(corpus)), minhash.MinhashDedupSignature("signatures")]),
        (minhash.MinhashConfig().num_buckets, [minhash.MinhashDedupBuckets("signatures", "buckets")]),
        (1, [minhash.MinhashDedupCluster("buckets", "clusters")]),
        (FILES, [JsonlReader(str(corpus)), minhash.MinhashDedupFilter("clusters"), ParquetWriter("kept")]),
    ]
    for number, (tasks, pipeline) in enumerate(stages):
        workers = min(tasks, os.cpu_count() or 1)
        LocalPipelineExecutor(pipeline, tasks, workers, logging_dir=f"logs/{number}", start_method="fork").run()
    import pyarrow.dataset

    return {"kept": pyarrow.dataset.dataset("kept").count_rows()}


def _as_folder(lines: list[str], folder: Path) -> Path:
    """datatrove shares out whole files."""
    folder.mkdir()
    for number, (start, end) in enumerate(itertools.pairwise(len(lines) * n // FILES for n in range(FILES + 1))):
        (folder / f"{number}.jsonl").write_text("".join(lines[start:end]))
    return folder


def compare(small: Path, large: Path, folder: Path) -> None:
    def run(side: str, corpus: Path) -> Measurement:
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            command = [sys.executable, Path(__file__).resolve(), corpus, corpus, "--side", side]
            return measure(command, Path(scratch), {"MARIN_PREFIX": scratch, "DAGSTER_HOME": str(folder / "dagster")})

    with small.open() as few, large.open() as many:
        prose, lines = list(few), list(many)
    corpora = {"small": prose, "tiny": lines[:FILES], "tenth": lines[::10], "large": lines}
    paths = {name: _as_folder(rows, folder / name) for name, rows in corpora.items()}
    run("deduplicate", paths["tiny"])
    ours, theirs = run("deduplicate", paths["small"]), run("datatrove", paths["small"])
    print("| MinHash, whole process | Seconds | Peak MB | Documents removed |\n|---|---|---|---|")
    for label, side in {"marin-assets": ours, "datatrove": theirs}.items():
        print(f"| {label} | {side.seconds:.1f} | {side.peak_mb:,.0f} | {len(prose) - side.figures['kept']:,} |")
    print(f"\nRatio: {theirs.seconds / ours.seconds:.1f}\n")
    print("| Step | Seconds, a tenth | All | Ratio | Peak MB, a tenth | All |\n|---|---|---|---|---|---|")
    for step in STEPS:
        start_up, tenth, whole = (run(step, paths[name]) for name in ("tiny", "tenth", "large"))
        first, second = tenth.seconds - start_up.seconds, whole.seconds - start_up.seconds
        figures = f"{first:.1f} | {second:.1f} | {second / first:.1f} | {tenth.peak_mb:,.0f} | {whole.peak_mb:,.0f}"
        print(f"| `{step}` | {figures} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", type=lambda text: Path(text).resolve(), nargs=2, metavar="CORPUS")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side:
        corpus = options.paths[0]
        print(json.dumps(_datatrove(corpus) if options.side == "datatrove" else _ours(options.side, corpus)))
        return
    with tempfile.TemporaryDirectory() as folder:
        compare(*options.paths, Path(folder))


if __name__ == "__main__":
    main()
