"""Documents as curation steps see them, and as they store them."""

import base64
import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow

from marin_assets.data.readers import BadRecord, scan
from marin_assets.data.readers.columnar import CURATED_FORMAT, CURATED_KEY
from marin_assets.data.reading import Reading
from marin_assets.data.skipped import setting_aside

KEPT, REMOVED = "data", "removed"
BAD_RECORD = "bad_record"


class Document(NamedTuple):
    id: str
    text: str
    fields: dict[str, Any]

    def as_dict(self) -> dict[str, Any]:
        return {**self.fields, "id": self.id, "text": self.text}

    def with_fields(self, **fields: Any) -> "Document":
        return self._replace(fields={**self.fields, **fields})


class Verdict(NamedTuple):
    document: Document
    folder: str = KEPT
    reason: str = ""
    match: str | None = None
    """What a removed document is a copy of."""


def removed(document: Document, reason: str, match: str | None = None) -> Verdict:
    return Verdict(document, REMOVED, reason, match)


class Batch(NamedTuple):
    task: int
    start: int
    """How many of the task's documents come before it."""
    documents: list[Document]
    bad: list[Verdict]


class Output(NamedTuple):
    tables: dict[str, Any]
    """By folder."""
    counts: Counter[str]


Judge = Callable[[Batch], Sequence[Verdict]]
"""Gives a verdict for each document, in order."""


def one_by_one(judge: Callable[[Document], Verdict]) -> Judge:
    return lambda batch: list(map(judge, batch.documents))


def read_corpus(files: Mapping[str, str], reading: Reading, *, markup: bool = False) -> Iterator[Document | Verdict]:
    """The documents of files, which map paths to names, and a verdict for each bad record that may be skipped."""
    for path, name in files.items():
        for number, found in enumerate(scan(path, reading, markup=markup), start=1):
            if isinstance(found, BadRecord):
                fields = {"file": name, "place": found.place, "cause": found.cause}
                yield removed(Document(f"{name}#{number}", found.content, fields), BAD_RECORD)
                continue
            text, fields = found
            own = fields.pop("id") if type(fields.get("id")) in (str, int) else ""
            for taken in {"id", "text"} & fields.keys():
                if (value := fields.pop(taken)) is not None:
                    fields[f"original_{taken}"] = value
            yield Document(f"{name}#{number}" if own == "" else _encodable(str(own)), text, fields)


def read_good_documents(files: Mapping[str, str], reading: Reading, folder: str) -> Iterator[Document]:
    """For a step that has no removed documents to put the bad records among."""
    with setting_aside(folder, "00000") as set_aside:
        for found in read_corpus(files, reading):
            if isinstance(found, Document):
                yield found
            else:
                bad = found.document
                set_aside(bad.fields["file"], BadRecord(bad.fields["place"], bad.fields["cause"], bad.text))


def _encodable(text: str) -> str:
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def _as_json(value: Any) -> Any:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, set | frozenset):
        return sorted(value)
    if hasattr(value, "tolist") or hasattr(value, "isoformat"):
        return value.tolist() if hasattr(value, "tolist") else value.isoformat()
    if type(value).__module__ in ("decimal", "datetime", "uuid", "pathlib"):
        return str(value)
    raise TypeError(f"a document's field holds a {type(value).__name__}, which JSON cannot store")


_ENCODER = json.JSONEncoder(sort_keys=True, separators=(",", ":"), default=_as_json)


def check_fields(fields: dict[str, Any]) -> dict[str, Any]:
    _ENCODER.encode(fields)
    return fields


def as_table(verdicts: Sequence[Verdict], folder: str) -> Any:
    columns: dict[str, Sequence[str | None]] = {
        "id": [each.document.id for each in verdicts],
        "text": [each.document.text for each in verdicts],
        "metadata": [_ENCODER.encode(each.document.fields) for each in verdicts],
    }
    if folder == REMOVED:
        columns |= {"reason": [each.reason for each in verdicts], "match": [each.match for each in verdicts]}
    schema = pyarrow.schema([(name, pyarrow.string()) for name in columns], {CURATED_KEY: str(CURATED_FORMAT)})
    return pyarrow.table(columns, schema)


def judged(batch: Batch, verdicts: Sequence[Verdict]) -> Output:
    counts, folders = Counter[str](), dict[str, list[Verdict]]()
    for before, verdict in zip([*[None] * len(batch.bad), *batch.documents], [*batch.bad, *verdicts], strict=True):
        folders.setdefault(verdict.folder, []).append(verdict)
        if verdict.folder == REMOVED:
            counts[f"{REMOVED}/{verdict.reason}"] += 1
        elif before is not None:
            counts[f"kept/{verdict.folder}"] += 1
            counts["kept_characters"] += len(verdict.document.text)
            counts["changed"] += verdict.document.text != before.text
    counts["characters"] = sum(len(document.text) for document in batch.documents)
    return Output({folder: as_table(members, folder) for folder, members in folders.items()}, counts)
