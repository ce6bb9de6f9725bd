"""Records with audio in, documents with codes out."""

import posixpath
from dataclasses import dataclass
from typing import Any

from marin_assets import storage
from marin_assets.data.curation.documents import Decision, Document, removed
from marin_assets.data.readers.records import RecordError, describe_fields, describe_type, find_name
from marin_assets.data.speech.audio import TooLong, decode_audio
from marin_assets.data.speech.mimi import Mimi
from marin_assets.data.speech.transcripts import RESERVED, as_document
from marin_assets.errors import MarinError
from marin_assets.globs import is_hidden


@dataclass(frozen=True)
class ClipEncoder:
    codec: Mimi
    table: tuple[str, str] | None
    """The artifact's folder and the path of the only table, if records may name files beside that."""
    codebooks: int
    audio_key: str
    max_seconds: float
    skip_bad_records: bool

    def _content(self, audio: Any) -> bytes:
        """`datasets` stores audio as a pair of bytes and a path, of which either may be null."""
        audio = audio.get("bytes") or audio.get("path") if isinstance(audio, dict) else audio
        if not isinstance(audio, bytes | str):
            raise RecordError(f"the field {self.audio_key!r} is {describe_type(audio)}, not an audio file or its name.")
        return audio if isinstance(audio, bytes) else self._read_file(audio)

    def _read_file(self, name: str) -> bytes:
        if self.table is None:
            raise MarinError(
                f"the field {self.audio_key!r} names files, such as {name!r}. "
                'Make their folder an artifact, and pass one table of it: `adopt(...) / "metadata.csv"`.'
            )
        root, table = self.table
        folder = posixpath.dirname(table.removeprefix(root + "/"))
        inner = posixpath.normpath(posixpath.join(folder, name.strip().replace("\\", "/")))
        if inner.startswith("/") or is_hidden(inner) or not (path := storage.locate(root, inner)):
            raise RecordError(f"there is no file {name!r} beside its table.")
        return b"" if storage.is_folder(path) else storage.read_bytes(path)

    def process(self, record: Document) -> Decision:
        if (name := find_name(record.fields, self.audio_key)) is None:
            fields = describe_fields(record.as_dict())
            raise MarinError(f"{record.id}: no field {self.audio_key!r}. Its fields are {fields}; set audio_key=.")
        clip = record._replace(fields={k: v for k, v in record.fields.items() if k != name or isinstance(v, str)})
        try:
            if found := RESERVED.search(clip.text):
                raise RecordError(f"its text holds {found[0]!r}, which would be taken for a token.")
            samples = decode_audio(self._content(record.fields[name]), self.codec.rate, self.max_seconds)
        except TooLong:
            return removed(clip, "too_long")
        except RecordError as error:
            if not self.skip_bad_records:
                raise MarinError(f"{clip.id}: {error} To skip such clips, pass skip_bad_records=True.") from None
            return removed(clip.with_fields(cause=str(error)), "bad_clip")
        transcript, seconds = clip.text.strip(), round(len(samples) / self.codec.rate, 3)
        text = as_document(self.codec.encode(samples, self.codebooks).tolist(), transcript)
        return Decision(clip._replace(text=text).with_fields(transcript=transcript, seconds=seconds))
