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
from marin_assets.data.curation.documents import Document, Judge, Verdict, one_by_one, removed
from marin_assets.errors import MarinError
from marin_assets.fields import checked_call, normalize, suggests_keywords
from marin_assets.steps.curation.recipe import Curate, curation_handle
from marin_assets.steps.local_copies import local_inputs
from marin_assets.steps.sources import corpus


@dataclass(frozen=True, kw_only=True)
class _Applies(Curate):
    function: Callable[..., Any]
    arguments: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        normalize(self, "arguments", checked_call("function", self.function, self.arguments, positional=1))

    def verdict(self, document: Document, result: Any) -> Verdict:
        raise NotImplementedError

    def judge(self, job: Job, cleanup: ExitStack) -> Judge:
        arguments = codec.snapshot(self.arguments or {}, "arguments", cleanup.enter_context(local_inputs(job)))

        def judge(document: Document) -> Verdict:
            try:
                return self.verdict(document, self.function(copy.deepcopy(document.as_dict()), **arguments))
            except Exception as error:
                raise MarinError(f"{self.function.__name__} failed on {document.id}: {explain(error)}") from error

        return one_by_one(judge)


@dataclass(frozen=True, kw_only=True)
class MapDocuments(_Applies):
    def action(self) -> str:
        return f"changed by {self.function.__name__}"

    def verdict(self, document: Document, result: Any) -> Verdict:
        return Verdict(document.replaced_by(result))


@dataclass(frozen=True, kw_only=True)
class FilterDocuments(_Applies):
    def action(self) -> str:
        return f"as far as {self.function.__name__} keeps them"

    def verdict(self, document: Document, result: Any) -> Verdict:
        return Verdict(document) if result else removed(document, self.function.__name__)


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
