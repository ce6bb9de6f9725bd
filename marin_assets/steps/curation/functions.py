"""Steps that run the user's own function on each document."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Unpack

from marin_assets.artifacts.graph import codec
from marin_assets.artifacts.graph.handle import ArtifactStep
from marin_assets.artifacts.graph.recipe import Job
from marin_assets.artifacts.graph.resources import ResourceConfig
from marin_assets.artifacts.user_code.tracebacks import explain
from marin_assets.errors import MarinError
from marin_assets.fields import checked_call, normalize, suggests_keywords
from marin_assets.steps.curation.recipe import Curate, curation_handle
from marin_assets.steps.local_copies import local_inputs
from marin_assets.steps.sources import corpus

if TYPE_CHECKING:
    from marin_assets.data.curation.documents import Document, Judge, Verdict


@dataclass(frozen=True, kw_only=True)
class _Applies(Curate):
    function: Callable[..., Any]
    arguments: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        normalize(self, "arguments", checked_call("function", self.function, self.arguments, positional=1))

    def verdict(self, document: "Document", result: Any) -> "Verdict":
        raise NotImplementedError

    @contextlib.contextmanager
    def judging(self, job: Job) -> Iterator["Judge"]:
        from marin_assets.data.curation.documents import one_by_one

        def judge(document: "Document") -> "Verdict":
            try:
                return self.verdict(document, self.function(copy.deepcopy(document.as_dict()), **arguments))
            except Exception as error:
                raise MarinError(f"{self.function.__name__} failed on {document.id}: {explain(error)}") from error

        with local_inputs(job) as path:
            arguments = codec.snapshot(self.arguments or {}, "arguments", path)
            yield one_by_one(judge)


@dataclass(frozen=True, kw_only=True)
class MapDocuments(_Applies):
    def action(self) -> str:
        return f"changed by {self.function.__name__}"

    def verdict(self, document: "Document", result: Any) -> "Verdict":
        from marin_assets.data.curation.documents import Verdict, check_fields
        from marin_assets.data.readers.records import as_text, describe_type

        if isinstance(result, str):
            return Verdict(document._replace(text=as_text(result, "text")))
        if not isinstance(result, Mapping) or "text" not in result:
            what = "a dict without 'text'" if isinstance(result, Mapping) else describe_type(result)
            raise MarinError(f"it must return the new text or the whole document, and returned {what}")
        fields = check_fields({key: value for key, value in result.items() if key not in ("id", "text")})
        return Verdict(document._replace(text=as_text(result["text"], "text"), fields=fields))


@dataclass(frozen=True, kw_only=True)
class FilterDocuments(_Applies):
    def action(self) -> str:
        return f"as far as {self.function.__name__} keeps them"

    def verdict(self, document: "Document", result: Any) -> "Verdict":
        from marin_assets.data.curation.documents import Verdict, removed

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
