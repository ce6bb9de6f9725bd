"""A curation step's summary: how many documents it and the steps before it kept, and examples of those removed."""

from collections.abc import Iterable, Sequence
from typing import Any

from marin_assets import storage, visuals
from marin_assets.artifacts.graph.pointers import Pointer, as_path
from marin_assets.artifacts.graph.recipe import Job
from marin_assets.artifacts.store.record import RECORD_FILE
from marin_assets.data.tasks import Shard
from marin_assets.steps.preview import excerpt, preview_folder
from marin_assets.steps.sources.corpus import Part

_REASONS_PRINTED, _REASONS_SHOWN, _EXAMPLES_EACH = 3, 12, 2
_COLUMNS = ("step", "read", "kept", "share kept", "changed", "characters kept")


def finish(job: Job, shards: Sequence[Shard], source: Iterable[Part], folders: Sequence[str]) -> dict[str, Any]:
    """Write `counts.json`, and return the summary."""
    from marin_assets.data.curation.shards import removed_examples, write_counts

    counts = write_counts(job.output, shards, folders)
    read, kept, changed, reasons = counts["read"], counts["kept"], counts["changed"], list(counts["removed"].items())
    why = "".join(f"; {count:,} {reason}" for reason, count in reasons[:_REASONS_PRINTED])
    if others := sum(count for _, count in reasons[_REASONS_PRINTED:]):
        why += f"; {others:,} for other reasons"
    print(f"kept {kept:,} of {read:,} documents" + f", and changed {changed:,}" * bool(changed) + why)
    row = [job.name, read, kept, f"{kept / max(read, 1):.1%}", changed, counts["kept_characters"]]
    splits = {key: count for key, count in counts.items() if key.endswith("_documents")}
    for folder in (folder for folder in folders if kept and counts.get(f"{folder}_documents") == 0):
        print(f"warning: the {folder} split has none of the {kept:,} documents. Change `validation`, or add documents.")
    summary = {"documents": kept, "removed": read - kept, **splits}
    summary["funnel"] = visuals.table(_COLUMNS, [*_earlier_rows(job, source), row])
    if reasons:
        examples = (
            [reason, *map(excerpt, example)]
            for reason, _ in reasons[:_REASONS_SHOWN]
            for example in removed_examples(job.output, shards, reason, _EXAMPLES_EACH)
        )
        summary["reasons"] = visuals.table(["reason", "documents"], reasons[:50])
        summary["removed_examples"] = visuals.table(["reason", "id or URL", "match or cause", "text"], examples)
    return summary | preview_folder(storage.join(job.output, folders[0]))


def _earlier_rows(job: Job, source: Iterable[Part]) -> list[list[Any]]:
    rows: dict[str, list[Any]] = {}
    for part in source:
        if isinstance(part, Pointer) and (path := storage.locate(job.path(as_path(part).artifact), RECORD_FILE)):
            rows |= {row[0]: row for row in storage.read_json(path)["summary"].get("funnel", {}).get("rows", ())}
    return list(rows.values())
