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
from marin_assets.artifacts.user_code.tracebacks import explain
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
                raise MarinError(f"{self.function.__name__} failed on {document.id}: {explain(error)}") from error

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
    """`function(document, **arguments)` gets a dict with `id`, `text` and the other fields.

    It returns the new text, or the whole dict. A document keeps its id.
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
    """Keep the documents for which `function(document, **arguments)` is true."""
    fields = _code_fields(function, arguments)
    return curation_handle(FilterDocuments, name, source, version, resources, reading, **fields)
