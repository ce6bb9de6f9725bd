"""Reading a corpus as documents, and the files that a curation step writes: Parquet shards and `counts.json`."""

import itertools
import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow
import pyarrow.parquet

from marin_assets import storage
from marin_assets.data.curation.documents import (
    BAD_RECORD,
    COUNTS_FILE,
    FIELDS_ENCODER,
    REMOVED,
    Batch,
    Decision,
    Document,
    Output,
    removed,
)
from marin_assets.data.readers import BadRecord, scan_rows
from marin_assets.data.readers.columnar import CURATED_FORMAT, CURATED_KEY, open_parquet
from marin_assets.data.readers.parts import FilePart
from marin_assets.data.readers.records import shown_cause
from marin_assets.data.reading import Reading
from marin_assets.data.skipped import skipped_writer
from marin_assets.data.tasks import Shard
from marin_assets.errors import MarinError

_ROW_GROUP_BYTES = 4 << 20


def read_corpus(
    files: Mapping[str, str],
    reading: Reading,
    *,
    markup: bool = False,
    first_file: int = 0,
    part: FilePart | None = None,
) -> Iterator[Document | Decision]:
    """The documents of files, which map paths to names, and a decision for each bad record that may be skipped.

    With `part` there is one file, and only that is read of it.
    """
    for file, (path, name) in enumerate(files.items(), start=first_file):
        rows = scan_rows(path, reading, markup=markup, part=part)
        for number, (row, line, found) in enumerate(rows, start=part.records_before + 1 if part else 1):
            if isinstance(found, BadRecord):
                fields = {"file": name, "place": found.place, "cause": found.cause}
                yield removed(Document(f"{name}#{number}", found.content, fields, (file, row, line)), BAD_RECORD)
                continue
            text, fields = found
            own = fields.pop("id") if type(fields.get("id")) in (str, int) else ""
            for taken in {"id", "text"} & fields.keys():
                if (value := fields.pop(taken)) is not None:
                    fields[f"original_{taken}"] = value
            yield Document(f"{name}#{number}" if own == "" else _encodable(str(own)), text, fields, (file, row, line))


def read_good_documents(files: Mapping[str, str], reading: Reading, folder: str) -> Iterator[Document]:
    """Like `read_corpus`, except that bad records are saved in `skipped/` under `folder`."""
    with skipped_writer(folder, "00000") as write_skipped:
        for found in read_corpus(files, reading):
            if isinstance(found, Document):
                yield found
            else:
                bad = found.document
                write_skipped(bad.fields["file"], BadRecord(bad.fields["place"], bad.fields["cause"], bad.text))


def _encodable(text: str) -> str:
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def as_table(decisions: Sequence[Decision], folder: str) -> Any:
    columns: dict[str, Sequence[str | None]] = {
        "id": [each.document.id for each in decisions],
        "text": [each.document.text for each in decisions],
        "metadata": [FIELDS_ENCODER.encode(each.document.fields) for each in decisions],
    }
    if folder == REMOVED:
        columns |= {"reason": [each.reason for each in decisions], "match": [each.match for each in decisions]}
    schema = pyarrow.schema([(name, pyarrow.string()) for name in columns], {CURATED_KEY: str(CURATED_FORMAT)})
    return pyarrow.table(columns, schema)


def to_output(batch: Batch, decisions: Sequence[Decision]) -> Output:
    counts, folders = Counter[str](), dict[str, list[Decision]]()
    for before, decision in zip([*[None] * len(batch.bad), *batch.documents], [*batch.bad, *decisions], strict=True):
        folders.setdefault(decision.folder, []).append(decision)
        if decision.folder == REMOVED:
            counts[f"{REMOVED}/{decision.reason}"] += 1
        elif before is not None:
            counts[f"kept/{decision.folder}"] += 1
            counts["kept_characters"] += len(decision.document.text)
            counts["changed"] += decision.document.text != before.text
    counts["characters"] = sum(len(document.text) for document in batch.documents)
    origins = {folder: [each.document.origin for each in members] for folder, members in folders.items()}
    return Output({folder: as_table(members, folder) for folder, members in folders.items()}, counts, origins)


def write_table(path: str, table: Any) -> int:
    """Returns the file's size."""
    rows = max(1, table.num_rows * _ROW_GROUP_BYTES // max(table.nbytes, 1))
    with storage.create(path) as file:
        pyarrow.parquet.write_table(table, file, rows, compression="zstd", use_dictionary=False, write_statistics=False)
        return file.tell()


def read_row(path: str, index: int, column: str) -> str:
    """One cell of a shard. Only its row group's part of that column is read."""
    with storage.open_file(path) as file, open_parquet(file, path) as parquet:
        for group in range(parquet.num_row_groups):
            if index < (rows := parquet.metadata.row_group(group).num_rows):
                return parquet.read_row_group(group, [column], use_threads=False)[column][index].as_py()
            index -= rows
    raise MarinError(f"{path} has too few rows")


def count_rows(path: str) -> int:
    with storage.open_file(path) as file, open_parquet(file, path) as parquet:
        return parquet.metadata.num_rows


def write_counts(output: str, shards: Sequence[Shard], folders: Sequence[str]) -> dict[str, Any]:
    """Write and return `counts.json`. Each of `folders` gets a shard, if only an empty one."""
    counts = sum((Counter(shard["counts"]) for shard in shards), Counter[str]())
    reasons = Counter({key.partition("/")[2]: n for key, n in sorted(counts.items()) if key.startswith(f"{REMOVED}/")})
    if not counts["documents"] and reasons:
        _, cause, _ = removed_examples(output, shards, BAD_RECORD, 1)[0]
        raise MarinError(f"all {counts['records']:,} records are bad. The first is {cause}")
    kept = {folder: counts[f"kept/{folder}"] for folder in folders}
    for folder in (folder for folder in folders if not kept[folder]):
        write_table(storage.join(output, folder, "00000-00000.parquet"), as_table([], folder))
    totals: dict[str, Any] = {"read": counts["records"], "kept": sum(kept.values())}
    totals |= {key: counts[key] for key in ("changed", "characters", "kept_characters")}
    totals |= {f"{folder}_documents": count for folder, count in kept.items() if len(folders) > 1}
    totals["removed"] = dict(reasons.most_common())
    storage.write_json(storage.join(output, COUNTS_FILE), totals)
    return totals


def removed_examples(output: str, shards: Sequence[Shard], reason: str, count: int) -> list[tuple[str, str, str]]:
    """The first documents that were removed for a reason: the id or URL of each, its match or cause, and its text."""
    shard = next(shard for shard in shards if f"{REMOVED}/{reason}" in shard["counts"])
    path = storage.join(output, next(name for name in shard["files"] if name.startswith(f"{REMOVED}/")))
    with storage.open_file(path) as file, open_parquet(file, path) as parquet:
        rows = (
            row for batch in parquet.iter_batches(256, use_threads=False) for row in _with_reason(batch, reason, count)
        )
        return [(_label(row), _cause(row), row["text"]) for row in itertools.islice(rows, count)]


def _with_reason(batch: Any, reason: str, count: int) -> list[dict[str, Any]]:
    indices = [index for index, each in enumerate(batch["reason"].to_pylist()) if each == reason]
    return batch.take(indices[:count]).to_pylist() if indices else []


def _label(row: dict[str, Any]) -> str:
    """The id of a crawl's record is a random number, which tells a reader nothing."""
    url = json.loads(row["metadata"]).get("url") if row["id"].startswith("<urn:") else None
    return url if url and isinstance(url, str) else row["id"]


def _cause(row: dict[str, Any]) -> str:
    if row["reason"] != BAD_RECORD:
        return row["match"] or ""
    return shown_cause("{file}, {place}: {cause}".format_map(json.loads(row["metadata"])))
