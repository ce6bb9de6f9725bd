"""Steps that rewrite each document's text."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Unpack

from marin_assets.artifacts.graph.handle import ArtifactStep
from marin_assets.artifacts.graph.recipe import Job
from marin_assets.artifacts.graph.resources import ResourceConfig
from marin_assets.data.curation import cleaning
from marin_assets.data.curation.documents import Processor, per_document
from marin_assets.fields import check_choice, check_flags, suggests_keywords
from marin_assets.steps.curation.recipe import Curate, curation_handle
from marin_assets.steps.sources import corpus


@dataclass(frozen=True, kw_only=True)
class ExtractText(Curate):
    reads_markup = True

    def action(self) -> str:
        return "as the main text of their HTML"

    def processor(self, job: Job, cleanup: ExitStack) -> Processor:
        from marin_assets.data.curation.extraction import extract_main_text

        return per_document(extract_main_text)


@dataclass(frozen=True, kw_only=True)
class NormalizeText(Curate):
    form: str = "NFC"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice(self, "form", ("NFC", "NFKC", "NFD", "NFKD"))

    def action(self) -> str:
        return f"normalized to {self.form}"

    def processor(self, job: Job, cleanup: ExitStack) -> Processor:
        return per_document(lambda document: cleaning.normalize_document(document, self.form))


@dataclass(frozen=True, kw_only=True)
class MaskPii(Curate):
    emails: bool = True
    ip_addresses: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_flags(self, "emails", "ip_addresses")

    def action(self) -> str:
        return "with addresses masked"

    def processor(self, job: Job, cleanup: ExitStack) -> Processor:

        return per_document(lambda document: cleaning.mask_document(document, self.emails, self.ip_addresses))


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
