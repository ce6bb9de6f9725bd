"""What each kind of step provides to the store, and what the store gives it in return."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from marin_assets import storage
from marin_assets.artifacts.graph import codec
from marin_assets.artifacts.graph.checks import Check, CheckResults
from marin_assets.artifacts.graph.pointers import ArtifactRef, Pointer, as_path
from marin_assets.artifacts.graph.resources import ResourceConfig
from marin_assets.artifacts.graph.sources import FileSource, Source, SourceState, is_web_url

RESULTS_FILE = "results.json"


@dataclass(frozen=True)
class Progress:
    done: int
    total: int
    unit: str
    metrics: dict[str, str] = field(default_factory=dict)
    """Short texts for a progress bar."""
    values: dict[str, float] = field(default_factory=dict)
    """The latest value of each metric, for the UI to show and to plot while the step runs."""
    share: int | None = None
    """Which one it is about, in a step with `has_fixed_shares`. The coordinator adds those up."""


@dataclass(frozen=True)
class Estimate:
    """What a build would take, for `plan`."""

    values: dict[str, Any] = field(default_factory=dict)
    lines: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    compiled: dict[str, Any] = field(default_factory=dict)
    """What `plan --compile` found."""


@dataclass(frozen=True)
class Rank:
    """A worker's index among the workers that build one artifact together."""

    index: int = 0
    count: int = 1
    address: str = ""
    """Where rank 0 listens for the others."""
    on_machine: int = 0
    """Its local rank: its index among the workers on its machine."""
    is_on_cluster: bool = False
    """Whether its machine, with its disk, goes away with the job."""


@dataclass(frozen=True)
class KnownFiles:
    """The paths that tell whether a correction concerns an artifact. Some of the files may be gone by now."""

    read: Sequence[str]
    """Those of its sources and its direct inputs."""
    written: Sequence[str] = ()
    """Its own, if it was finished."""


@dataclass(frozen=True)
class Payload:
    """The files that an artifact's digest covers."""

    prefix: str = ""
    without: tuple[str, ...] = ()
    """The prefixes of files that only describe the others."""

    def __contains__(self, name: str) -> bool:
        return name.startswith(self.prefix) and not name.startswith(self.without)


@dataclass(frozen=True)
class Correction:
    """A wrong result of earlier releases that a step no longer gives."""

    edition: int
    """The first edition of the step that has it."""
    description: str
    can_affect: Callable[[Any, KnownFiles], bool] = lambda recipe, files: True
    """Only asked about artifacts of an earlier edition, but then on every run, so it reads small files at most."""

    def concerns(self, recipe: "Recipe", files: KnownFiles) -> bool:
        """An outage says nothing of the files, and must not stop a cached run. The next run asks again."""
        try:
            return self.can_affect(recipe, files)
        except OSError:
            return False


@dataclass(frozen=True)
class Job:
    """One attempt at an artifact, as its worker sees it."""

    name: str
    version: str
    output: str
    """The folder to write to. It holds an earlier attempt's files only if that had the same recipe and inputs."""
    inputs: Mapping[str, str]
    sources: Mapping[str, SourceState]
    resources: ResourceConfig
    report: Callable[[Progress], None]
    rank: Rank
    config: dict[str, Any]
    """The recipe as JSON."""
    cache: str
    """A folder of the store for what is costly to get again, and is named by a hash of all that it depends on."""
    round: int = 0
    first_share: int = 0
    """With `Recipe.has_fixed_shares`, the share of rank 0. The other ranks have those after it."""
    missing: Mapping[str, str] = field(default_factory=dict)
    """Why each input that could not be built is not in `inputs`. See `Recipe.accepts_missing_inputs`."""
    doubts: int = 0
    """Goes up when what earlier attempts read for the fields in `ignored_on_resume` cannot be trusted."""
    config_in_0_1: dict[str, Any] | None = None
    """That of release 0.1's last attempt, if it made one. Its work does not say which config it came from."""
    announce: Callable[[str, int], None] = lambda activity, step: None
    """Tells the watchdog what the worker turns to. A worker that never calls it has no deadline."""

    def path(self, pointer: Pointer) -> str:
        path = as_path(pointer)
        return storage.join(self.inputs[path.artifact.name], path.relative)

    def reporter(self, unit: str) -> Callable[[int, int], None]:
        return lambda done, total: self.report(Progress(done, total, unit))

    def source(self, source: Source) -> SourceState:
        return self.sources[source.label]


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The config of one kind of step. Its class name and field names are part of the stored format."""

    kind: ClassVar[str]
    corrections: ClassVar[tuple[Correction, ...]] = ()
    payload: ClassVar[Payload] = Payload()
    live_files: ClassVar[tuple[str, ...]] = ()
    """Line-by-line logs that show in the artifact's folder while it is being built."""
    cores: ClassVar[float] = 1
    """The cores to reserve when the resources name no number."""
    is_distributed: ClassVar[bool] = False
    """Whether `build` runs in all the processes of its resources at once."""
    rounds: ClassVar[int] = 1
    """How often sharded workers run `build_share`, at most. All finish one round before any starts the next."""
    is_light: ClassVar[bool] = False
    """Whether it is too little work for a cluster, and runs beside the coordinator."""
    adopts: ClassVar[bool] = False
    """Whether the artifact's files are those of its only source, left where they are."""
    accepts_missing_inputs: ClassVar[bool] = False
    """Whether it is built from the inputs that there are, when some have failed. It is built again once they exist."""
    is_whole_without_missing_inputs: ClassVar[bool] = False
    """Whether others may be built from it meanwhile. Its `build` then raises if a missing input could matter."""
    costly_files: ClassVar[str] = ""
    """If set, an edit keeps earlier work that has files whose names start with this, and does not delete it."""
    ignored_on_resume: ClassVar[tuple[str, ...]] = ()
    """Fields that count as a change, but that an interrupted attempt can take up halfway."""

    @property
    def edition(self) -> int:
        return max((correction.edition for correction in self.corrections), default=1)

    def corrections_since(self, edition: int, files: Callable[[], KnownFiles]) -> list[str]:
        """What has been corrected that an artifact of an earlier edition may have wrong."""
        later = [correction for correction in self.corrections if correction.edition > edition]
        return [correction.description for correction in later if correction.concerns(self, files())]

    @property
    def is_sharded(self) -> bool:
        """Whether the processes of its resources each run `build_share`, before one runs `build`."""
        return self.has_fixed_shares

    @property
    def needs_internet(self) -> bool:
        """Whether its work is to fetch or to call a service. On Slurm it then runs beside the coordinator.

        So it is if it reads a file on the web, also through `adopt`. A distributed step's `prefetch` copies its own.
        """
        inputs = (getattr(each, "recipe", None) for each in codec.references(self))
        readers = [each for each in inputs if each and each.adopts] + ([] if self.is_distributed else [self])
        return any(isinstance(s, FileSource) and is_web_url(s.pattern) for each in readers for s in each.sources())

    @property
    def has_fixed_shares(self) -> bool:
        """Whether each of those processes must run. Where they do not all fit at once, they then take turns."""
        return False

    @property
    def scratch_folder(self) -> str | None:
        """A folder in `Job.output` that is resumed with the rest, and deleted after the commit."""
        return None

    @property
    def resumable(self) -> bool:
        """Whether `build` can resume from the files of an interrupted attempt."""
        return True

    @property
    def extras(self) -> tuple[str, ...]:
        """The optional dependencies (extras) of marin-assets that its worker needs."""
        return ()

    @property
    def branches_from(self) -> ArtifactRef | None:
        """An input that need not be finished. If it was left unfinished, `Job.inputs` has the folder of its work.

        The recipe must hold all that decides the part of that input which it uses.
        """
        return None

    def can_branch_from(self, work: str) -> bool:
        """Whether that input's unfinished attempt got far enough to be of use."""
        return False

    def has_lost_its_parent(self, path: str, parent_path: str) -> bool:
        """For an artifact that was built from unfinished work: whether the finished input came from other work."""
        return False

    def reads_logs_of(self, parent: "Recipe") -> bool:
        """Whether it may read more of an input than its digest covers. Then any rebuild outdates a dev version."""
        return False

    def sources(self) -> Sequence[Source]:
        """What the step reads from outside the store."""
        return ()

    def sources_on_resume(self) -> Sequence[Source]:
        """The sources, without those that only the fields in `ignored_on_resume` read."""
        return self.sources()

    def settings_to_reproduce(self, summary: Mapping[str, Any]) -> dict[str, Any]:
        """Values of operational fields that make a build choose as the one with this summary did."""
        return {}

    def cached_warnings(self, files: Collection[str]) -> list[str]:
        """What its operational fields ask for that the built artifact, which has these files, does not hold."""
        return []

    def resource_warnings(self, resources: ResourceConfig) -> list[str]:
        """What the resources ask for that the step will not use."""
        return []

    def check_ancestors(self, locate: Callable[[ArtifactRef], str | None]) -> None:
        """Raise if those that are built, whose paths `locate` gives, show that building the others would be in vain."""

    def prefetch(self, sources: Mapping[str, SourceState], cache: str) -> None:
        """Fetch all that its workers would, so that those that share this user's disk need no internet.

        It runs in the coordinator. The arguments are those of the coming `Job`.
        """

    def build(self, job: Job) -> dict[str, Any]:
        """Write the artifact under `job.output`, in a worker. Returns a JSON summary for the record."""
        raise NotImplementedError

    def build_share(self, job: Job) -> bool | None:
        """Do `job.rank`'s part of `build`, and leave it where `build` finds it. True says that no round need follow."""
        raise NotImplementedError

    def checks(self) -> tuple[Check, ...]:
        return ()

    def run_checks(self, job: Job) -> CheckResults:
        """Read back what `build` wrote, in the same worker, and give a result for each of `checks`."""
        return {}

    def estimate(self, resources: ResourceConfig, inputs: Mapping[str, str]) -> Estimate:
        """`inputs` has the paths of the inputs that are built already."""
        return Estimate(warnings=tuple(self.resource_warnings(resources)))

    def describe(self) -> str:
        """One sentence for the UI."""
        raise NotImplementedError
