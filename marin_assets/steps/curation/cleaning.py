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
from marin_assets.steps.curation.corrections import ADDRESSES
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
    corrections = (*Curate.corrections, ADDRESSES)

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
    """Extract the main text of web pages, without menus and footers, and add the field `title`.

    Args:
        name: The artifact's name in the store, such as `"curated/text"`.
        source: HTML files, WARC archives, or records whose `text_key` holds HTML: a Hub dataset id, a file, folder,
            glob or URL, a handle, `handle / "glob"`, or a list of those.
        version: `"dev"`, which is rebuilt when something changes, or a date such as `"2026.06.28"`, which is never
            overwritten.
        resources: What to run on, by default the CPU. `ResourceConfig.with_cpu(replicas=4)` spreads the files over four
            workers.
        **reading: How the source is read.
            - `text_key="text"`: the field or column with the text. `"page.body"` reaches inside a record.
            - `sample_count`: read only the first N documents of each file.
            - `format`: "parquet", "arrow", "json", "csv", "tsv", "text", "html" or "warc". By default by extension.
            - `document`: "line", "paragraph" or "file", for text files. Or `separator`: the text between documents.
            - `encoding`: of files that are not UTF-8 and have no byte-order mark, such as "cp1252".
            - `delimiter`: of a CSV file, by default detected. With `quoted=False`, its quotes are only text.
            - `skip_bad_records=False`: skip and save records that cannot be read, instead of failing.
            - `subset`, `split`, `revision`: the config, the split and the commit, tag or branch of a Hub dataset.

    Returns:
        A handle to the documents, in `data/`. Pages without a main text are in `removed/`.

    Example:
        pages = extract_text("curated/text", "./crawl", "dev")
    """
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
    """Normalize Unicode, line ends and spaces, and drop invisible characters and runs of blank lines.

    Args:
        name: The artifact's name in the store, such as `"curated/normalized"`.
        source: The documents: a Hub dataset id, a file, folder, glob or URL, a handle, `handle / "glob"`, or a list of
            those.
        version: `"dev"`, which is rebuilt when something changes, or a date such as `"2026.06.28"`, which is never
            overwritten.
        form: The Unicode normalization form: "NFC", "NFKC", "NFD" or "NFKD".
        resources: What to run on, by default the CPU. `ResourceConfig.with_cpu(replicas=4)` spreads the files over four
            workers.
        **reading: How the source is read.
            - `text_key="text"`: the field or column with the text. `"page.body"` reaches inside a record.
            - `sample_count`: read only the first N documents of each file.
            - `format`: "parquet", "arrow", "json", "csv", "tsv", "text", "html" or "warc". By default by extension.
            - `document`: "line", "paragraph" or "file", for text files. Or `separator`: the text between documents.
            - `encoding`: of files that are not UTF-8 and have no byte-order mark, such as "cp1252".
            - `delimiter`: of a CSV file, by default detected. With `quoted=False`, its quotes are only text.
            - `skip_bad_records=False`: skip and save records that cannot be read, instead of failing.
            - `subset`, `split`, `revision`: the config, the split and the commit, tag or branch of a Hub dataset.

    Returns:
        A handle to the documents, in `data/`. Those that end up empty are in `removed/`.

    Example:
        clean = normalize_text("curated/normalized", "pages.jsonl", "dev", form="NFKC")
    """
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
    """Replace e-mail addresses and public IP addresses by ones that are reserved for examples.

    It masks the text and every other field but the id. The step's inputs still hold the addresses.

    Args:
        name: The artifact's name in the store, such as `"curated/masked"`.
        source: The documents: a Hub dataset id, a file, folder, glob or URL, a handle, `handle / "glob"`, or a list of
            those.
        version: `"dev"`, which is rebuilt when something changes, or a date such as `"2026.06.28"`, which is never
            overwritten.
        emails: Whether to replace e-mail addresses, by `email@example.com`.
        ip_addresses: Whether to replace public IP addresses, by `192.0.2.1` or `2001:db8::1`.
        resources: What to run on, by default the CPU. `ResourceConfig.with_cpu(replicas=4)` spreads the files over four
            workers.
        **reading: How the source is read.
            - `text_key="text"`: the field or column with the text. `"page.body"` reaches inside a record.
            - `sample_count`: read only the first N documents of each file.
            - `format`: "parquet", "arrow", "json", "csv", "tsv", "text", "html" or "warc". By default by extension.
            - `document`: "line", "paragraph" or "file", for text files. Or `separator`: the text between documents.
            - `encoding`: of files that are not UTF-8 and have no byte-order mark, such as "cp1252".
            - `delimiter`: of a CSV file, by default detected. With `quoted=False`, its quotes are only text.
            - `skip_bad_records=False`: skip and save records that cannot be read, instead of failing.
            - `subset`, `split`, `revision`: the config, the split and the commit, tag or branch of a Hub dataset.

    Returns:
        A handle to the documents, as Parquet files in `data/`.

    Example:
        masked = mask_pii("curated/masked", "pages.jsonl", "dev", ip_addresses=False)
    """
    return curation_handle(MaskPii, name, source, version, resources, reading, emails=emails, ip_addresses=ip_addresses)
