"""Steps that rewrite each document's text."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Unpack

from marin_assets.artifacts.graph.handle import ArtifactStep
from marin_assets.artifacts.graph.recipe import Job
from marin_assets.artifacts.graph.resources import ResourceConfig
from marin_assets.data.curation import cleaning
from marin_assets.fields import (
    check_choice,
    suggests_keywords,
)
from marin_assets.steps.curation.recipe import Curate, curation_handle
from marin_assets.steps.sources import corpus

if TYPE_CHECKING:
    from marin_assets.data.curation.documents import Document, Judge


def _rewriting(rewrite: Callable[[str], str]) -> "Judge":
    from marin_assets.data.curation.documents import Verdict, one_by_one, removed

    def judge(document: "Document") -> Verdict:
        text = rewrite(document.text)
        return Verdict(document._replace(text=text)) if text.strip() else removed(document, "empty")

    return one_by_one(judge)


@dataclass(frozen=True, kw_only=True)
class ExtractText(Curate):
    reads_markup = True

    def action(self) -> str:
        return "as the main text of their HTML"

    def judge(self, job: Job) -> "Judge":
        from marin_assets.data.curation.documents import Verdict, one_by_one, removed
        from marin_assets.data.readers.records import Fault
        from marin_assets.data.readers.web import to_main_text

        def judge(page: "Document") -> Verdict:
            fields = dict(page.fields)
            try:
                text = to_main_text(page.text, fields)
            except Fault:
                return removed(page, "nested_too_deeply")
            return Verdict(page._replace(text=text, fields=fields)) if text.strip() else removed(page, "no_main_text")

        return one_by_one(judge)


@dataclass(frozen=True, kw_only=True)
class NormalizeText(Curate):
    form: str = "NFC"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice(self, "form", ("NFC", "NFKC", "NFD", "NFKD"))

    def action(self) -> str:
        return f"normalized to {self.form}"

    def judge(self, job: Job) -> "Judge":
        return _rewriting(lambda text: cleaning.normalize(text, self.form))


@dataclass(frozen=True, kw_only=True)
class MaskPii(Curate):
    emails: bool = True
    ip_addresses: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        for flag in ("emails", "ip_addresses"):
            check_choice(self, flag, (False, True))

    def action(self) -> str:
        return "with addresses masked"

    def _mask(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._mask(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(self._mask, value))
        if isinstance(value, str):
            value = cleaning.mask_emails(value) if self.emails else value
            return cleaning.mask_addresses(value) if self.ip_addresses else value
        return value

    def judge(self, job: Job) -> "Judge":
        from marin_assets.data.curation.documents import Verdict, one_by_one

        return one_by_one(
            lambda each: Verdict(each._replace(text=self._mask(each.text), fields=self._mask(each.fields)))
        )


@suggests_keywords
def extract_text(
    name: str,
    source: corpus.Sources,
    version: str,
    *,
    resources: ResourceConfig | None = None,
    **reading: Unpack[corpus.Options],
) -> ArtifactStep[Any]:
    """The main text of web pages: HTML files, WARC archives, or records whose `text_key` holds HTML."""
    return curation_handle(ExtractText, name, source, version, resources, reading)


@suggests_keywords
def normalize_text(
    name: str,
    source: corpus.Sources,
    version: str,
    *,
    form: str = "NFC",
    resources: ResourceConfig | None = None,
    **reading: Unpack[corpus.Options],
) -> ArtifactStep[Any]:
    """One Unicode form and one kind of line end and space, without invisible characters or runs of blank lines."""
    return curation_handle(NormalizeText, name, source, version, resources, reading, form=form)


@suggests_keywords
def mask_pii(
    name: str,
    source: corpus.Sources,
    version: str,
    *,
    emails: bool = True,
    ip_addresses: bool = True,
    resources: ResourceConfig | None = None,
    **reading: Unpack[corpus.Options],
) -> ArtifactStep[Any]:
    """Replace e-mail addresses and public IP addresses, in all fields but the id, by ones that are nobody's."""
    return curation_handle(MaskPii, name, source, version, resources, reading, emails=emails, ip_addresses=ip_addresses)
