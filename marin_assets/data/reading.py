"""How a step reads its files. docs/data.md explains the options."""

import io
from dataclasses import dataclass

from marin_assets.data.formats import FORMATS
from marin_assets.errors import ConfigError
from marin_assets.fields import check_choice, check_flags, check_integers, check_texts, reject


@dataclass(frozen=True, kw_only=True)
class Reading:
    text_key: str = "text"
    sample_count: int | None = None
    format: str | None = None
    document: str | None = None
    separator: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    quoted: bool = True
    skip_bad_records: bool = False

    def __post_init__(self) -> None:
        check_texts(self, "text_key")
        check_integers(self, "sample_count", optional=True)
        check_choice(self, "format", (None, *FORMATS))
        check_choice(self, "document", (None, "line", "paragraph", "file"))
        check_flags(self, "quoted", "skip_bad_records")
        if self.separator is not None and not (isinstance(self.separator, str) and self.separator):
            reject("separator", self.separator, "a non-empty string")
        if self.separator and self.document:
            raise ConfigError("separator and document both say where a document ends. Pass one of them.")
        is_character = isinstance(self.delimiter, str) and len(self.delimiter) == 1 and self.delimiter not in '"\r\n'
        if self.delimiter is not None and not is_character:
            reject("delimiter", self.delimiter, "one character")
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding)
        except (LookupError, TypeError):
            reject("encoding", self.encoding, "the name of an encoding, such as 'cp1252'")

    @property
    def counts_lines(self) -> bool:
        """Whether the first n lines of a text file are its first n documents, so that a download can stop there."""
        changed = self.format or self.separator or self.encoding or self.skip_bad_records
        return not changed and self.document is None
