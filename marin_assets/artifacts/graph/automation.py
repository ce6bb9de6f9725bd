"""`automate`: an experiment's declaration that some of its handles should stay up to date by themselves."""

import zoneinfo
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from marin_assets.artifacts.graph.handle import ArtifactStep, as_handles, lineage
from marin_assets.artifacts.graph.sources import FileSource
from marin_assets.errors import ConfigError
from marin_assets.fields import check_choice, check_numbers, check_texts, reject, suggests_keywords


@dataclass(frozen=True, kw_only=True)
class Automation:
    """Iterates over its handles, so that it can stand wherever they can."""

    targets: tuple[ArtifactStep, ...]
    on: str | None
    cron: str | None
    timezone: str
    quiet_seconds: float
    new_versions: bool

    def __post_init__(self) -> None:
        if (self.on is None) == (self.cron is None):
            raise ConfigError('automate takes either cron="0 3 * * *", or on="files", "hub" or "inputs"')
        check_choice(self, "on", (None, "files", "hub", "inputs"))
        check_texts(self, "cron", optional=True)
        if self.cron and len(self.cron.split()) != 5 and not self.cron.startswith("@"):
            reject("cron", self.cron, "five fields, such as '0 3 * * *'")
        check_numbers(self, "quiet_seconds", zero=True)
        check_choice(self, "new_versions", (False, True))
        for handle in self.targets:
            if not (handle.is_dev or self.new_versions):
                raise ConfigError(
                    f"{handle} is a calendar version, which new data never rewrites. "
                    'Give it version="dev", or pass new_versions=True to automate.'
                )

    def __iter__(self) -> Iterator[ArtifactStep]:
        return iter(self.targets)


def unsettled_source(targets: Iterable[ArtifactStep], quiet_seconds: float, now: float) -> str | None:
    """The label of a source that has changed so lately that it may still be being copied."""
    files = {source for handle in lineage(targets) for source in handle.sources if isinstance(source, FileSource)}
    return min((source.label for source in files if now - source.last_change() < quiet_seconds), default=None)


@suggests_keywords
def automate(
    steps: ArtifactStep | Iterable[ArtifactStep],
    *,
    on: str | None = None,
    cron: str | None = None,
    timezone: str = "UTC",
    quiet_seconds: float = 60,
    new_versions: bool = False,
) -> Automation:
    """Keep steps up to date, on a schedule or when something that they read changes.

    Args:
        steps: A handle or a list of handles. Their version must be "dev", unless `new_versions` is set.
        on: What starts a run: "files" (a new or changed file), "hub" (a new commit of a Hugging Face repository) or
            "inputs" (anything that is out of date). Give either this or `cron`.
        cron: When to rebuild whatever is out of date, such as "0 3 * * *".
        timezone: The time zone of `cron` and of the dates of new versions, such as "Europe/Berlin".
        quiet_seconds: How long all files must have been unchanged, so that none is read while it is being copied.
        new_versions: Build what changed under a new version with that day's date, and keep the earlier ones.

    Returns:
        An automation to return from `build()`, alone or in a list with handles. It is a Dagster sensor or schedule,
        and is off until you switch it on in the UI.

    Example:
        inbox = tokenized("tokenized/inbox", "inbox/*.jsonl", "openai-community/gpt2", "dev")
        nightly = automate(inbox, cron="0 3 * * *")
    """
    try:
        timezone == "UTC" or zoneinfo.ZoneInfo(timezone)
    except (LookupError, ValueError, TypeError, OSError):
        reject("timezone", timezone, "a name such as 'Europe/Berlin'")
    targets = tuple(as_handles(steps, "steps"))
    return Automation(
        targets=targets, on=on, cron=cron, timezone=timezone, quiet_seconds=quiet_seconds, new_versions=new_versions
    )
