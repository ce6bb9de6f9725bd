"""What a curation step did, in figures and examples, after what the steps before it did."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from marin_assets import storage, visuals
from marin_assets.artifacts.graph.pointers import Pointer, as_path
from marin_assets.artifacts.graph.recipe import Job
from marin_assets.artifacts.store.record import RECORD_FILE
from marin_assets.data.curation.documents import BAD_RECORD, REMOVED, as_table
from marin_assets.data.curation.passes import write_table
from marin_assets.data.readers.columnar import open_parquet
from marin_assets.data.tasks import Shard
from marin_assets.errors import MarinError
from marin_assets.steps.curation.recipe import COUNTS_FILE
from marin_assets.steps.preview import excerpt, preview_folder
from marin_assets.steps.sources.corpus import Part

_REASONS_SHOWN, _EXAMPLES_EACH = 12, 2
_COLUMNS = ("step", "read", "kept", "share kept", "changed", "characters kept")


def finish(job: Job, shards: Sequence[Shard], source: Iterable[Part], folders: Sequence[str]) -> dict[str, Any]:
    """Write `counts.json`, and return the summary. Each of `folders` gets a shard, if only an empty one."""
    counts: Counter[str] = Counter()
    for shard in shards:
        counts.update(shard["counts"])
    reasons = Counter({key.partition("/")[2]: n for key, n in sorted(counts.items()) if key.startswith(f"{REMOVED}/")})
    examples = [row for reason, _ in reasons.most_common(_REASONS_SHOWN) for row in _examples(job, shards, reason)]
    if not counts["documents"] and reasons:
        raise MarinError(f"all {counts['records']:,} records are bad. The first is {examples[0][2]}")
    by_folder = {folder: counts[f"kept/{folder}"] for folder in folders}
    for folder in (folder for folder, count in by_folder.items() if not count):
        write_table(storage.join(job.output, folder, "00000-00000.parquet"), as_table([], folder))
    read, kept = counts["records"], sum(by_folder.values())
    own = {"read": read, "kept": kept, **{key: counts[key] for key in ("changed", "characters", "kept_characters")}}
    splits = {f"{folder}_documents": count for folder, count in by_folder.items() if len(folders) > 1}
    storage.write_json(storage.join(job.output, COUNTS_FILE), {**own, **splits, "removed": dict(reasons.most_common())})
    why = "".join(f"; {count:,} {reason}" for reason, count in reasons.most_common(3))
    print(
        f"kept {kept:,} of {read:,} documents" + f", and changed {counts['changed']:,}" * bool(counts["changed"]) + why
    )
    row = [job.name, read, kept, f"{kept / max(read, 1):.1%}", counts["changed"], counts["kept_characters"]]
    summary = {"documents": kept, "removed": read - kept, **splits}
    shown = {"funnel": visuals.table(_COLUMNS, [*_earlier_rows(job, source), row])}
    if reasons:
        shown["reasons"] = visuals.table(["reason", "documents"], reasons.most_common(50))
        shown["removed_examples"] = visuals.table(["reason", "id", "match or cause", "text"], examples)
    return {**summary, **shown, **preview_folder(storage.join(job.output, folders[0]))}


def _earlier_rows(job: Job, source: Iterable[Part]) -> list[list[Any]]:
    rows: dict[str, list[Any]] = {}
    for part in source:
        if isinstance(part, Pointer) and (path := storage.locate(job.path(as_path(part).artifact), RECORD_FILE)):
            rows |= {row[0]: row for row in storage.read_json(path)["summary"].get("funnel", {}).get("rows", ())}
    return list(rows.values())


def _examples(job: Job, shards: Sequence[Shard], reason: str) -> list[list[str]]:
    shard = next(shard for shard in shards if f"{REMOVED}/{reason}" in shard["counts"])
    path = storage.join(job.output, next(name for name in shard["files"] if name.startswith(f"{REMOVED}/")))
    found: list[dict[str, Any]] = []
    with storage.open_file(path) as file, open_parquet(file, path) as parquet:
        for batch in parquet.iter_batches(256, use_threads=False):
            places = [place for place, each in enumerate(batch["reason"].to_pylist()) if each == reason]
            found += batch.take(places[:_EXAMPLES_EACH]).to_pylist() if places else []
            if len(found) >= _EXAMPLES_EACH:
                break
    return [[reason, excerpt(row["id"]), excerpt(_why(row)), excerpt(row["text"])] for row in found[:_EXAMPLES_EACH]]


def _why(row: dict[str, Any]) -> str:
    if row["reason"] != BAD_RECORD:
        return row["match"] or ""
    return "{file}, {place}: {cause}".format_map(json.loads(row["metadata"]))
