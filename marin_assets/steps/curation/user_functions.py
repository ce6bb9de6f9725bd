"""Steps that run the user's own function on each document."""

import copy
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Unpack

from marin_assets.artifacts.graph import codec
from marin_assets.artifacts.graph.handle import ArtifactStep
from marin_assets.artifacts.graph.recipe import Job
from marin_assets.artifacts.graph.resources import ResourceConfig
from marin_assets.artifacts.user_code.tracebacks import describe_error
from marin_assets.data.curation.documents import Decision, Document, Processor, per_document, removed
from marin_assets.errors import MarinError
from marin_assets.fields import checked_call, normalize, suggests_keywords
from marin_assets.steps.curation.recipe import Curate, curation_handle
from marin_assets.steps.local_copies import local_inputs
from marin_assets.steps.sources import corpus


@dataclass(frozen=True, kw_only=True)
class _CallsFunction(Curate):
    function: Callable[..., Any]
    arguments: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        normalize(self, "arguments", checked_call("function", self.function, self.arguments, positional=1))

    def decision(self, document: Document, result: Any) -> Decision:
        raise NotImplementedError

    def processor(self, job: Job, cleanup: ExitStack) -> Processor:
        arguments = codec.snapshot(self.arguments or {}, "arguments", cleanup.enter_context(local_inputs(job)))

        def process(document: Document) -> Decision:
            try:
                return self.decision(document, self.function(copy.deepcopy(document.as_dict()), **arguments))
            except Exception as error:
                raise MarinError(
                    f"{self.function.__name__} failed on {document.id}: {describe_error(error)}"
                ) from error

        return per_document(process)


@dataclass(frozen=True, kw_only=True)
class MapDocuments(_CallsFunction):
    def action(self) -> str:
        return f"changed by {self.function.__name__}"

    def decision(self, document: Document, result: Any) -> Decision:
        return Decision(document.replaced_by(result))


@dataclass(frozen=True, kw_only=True)
class FilterDocuments(_CallsFunction):
    def action(self) -> str:
        return f"filtered by {self.function.__name__}"

    def decision(self, document: Document, result: Any) -> Decision:
        return Decision(document) if result else removed(document, self.function.__name__)


def _code_fields(function: Callable[..., Any], arguments: Mapping[str, Any] | None) -> dict[str, Any]:
    return {"function": codec.snapshot(function, "function"), "arguments": codec.snapshot(arguments, "arguments")}


@suggests_keywords
def map_documents(
    name: str,
    source: corpus.Sources,
    function: Callable[..., Any],
    version: str,
    *,
    arguments: Mapping[str, Any] | None = None,
    resources: ResourceConfig | None = None,
    **reading: Unpack[corpus.Options],
) -> ArtifactStep[Any]:
    """Change each document with a function of your own.

    Args:
        name: The artifact's name in the store, such as `"curated/short"`.
        source: The documents: a Hub dataset id, a file, folder, glob or URL, a handle, `handle / "glob"`, or a list of
            those.
        function: A top-level function, called as `function(document, **arguments)` with a dict of `id`, `text` and the
            other fields. It returns the new text, or the whole dict. The id cannot change. Its code is part of the
            fingerprint.
        version: `"dev"`, which is rebuilt when something changes, or a date such as `"2026.06.28"`, which is never
            overwritten.
        arguments: More keyword arguments for `function`. A handle among them arrives as a path.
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
        def truncate(document, *, characters):
            return document["text"][:characters]

        short = map_documents("curated/short", "pages.jsonl", truncate, "dev", arguments={"characters": 2000})
    """
    return curation_handle(MapDocuments, name, source, version, resources, reading, **_code_fields(function, arguments))


@suggests_keywords
def filter_documents(
    name: str,
    source: corpus.Sources,
    function: Callable[..., Any],
    version: str,
    *,
    arguments: Mapping[str, Any] | None = None,
    resources: ResourceConfig | None = None,
    **reading: Unpack[corpus.Options],
) -> ArtifactStep[Any]:
    """Keep the documents for which a function of your own returns true.

    Args:
        name: The artifact's name in the store, such as `"curated/long"`.
        source: The documents: a Hub dataset id, a file, folder, glob or URL, a handle, `handle / "glob"`, or a list of
            those.
        function: A top-level function, called as `function(document, **arguments)` with a dict of `id`, `text` and the
            other fields. Its code is part of the fingerprint.
        version: `"dev"`, which is rebuilt when something changes, or a date such as `"2026.06.28"`, which is never
            overwritten.
        arguments: More keyword arguments for `function`. A handle among them arrives as a path.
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
        A handle to the kept documents, in `data/`. The others are in `removed/`, each with its reason.

    Example:
        def is_long(document, *, words):
            return len(document["text"].split()) >= words

        long = filter_documents("curated/long", "pages.jsonl", is_long, "dev", arguments={"words": 50})
    """
    fields = _code_fields(function, arguments)
    return curation_handle(FilterDocuments, name, source, version, resources, reading, **fields)
