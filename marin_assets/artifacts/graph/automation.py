"""`automate`: an experiment's declaration that some of its handles should stay up to date by themselves."""

import zoneinfo
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from marin_assets.artifacts.graph.handle import ArtifactStep, as_handles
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
    """Rebuild `steps` on a `cron` schedule, or `on` a change to their `"files"`, `"hub"` commits or any `"inputs"`.

    Return the result from `build()`, alone or in its list, and switch it on in the UI. Files count once they have been
    unchanged for `quiet_seconds`. With `new_versions`, what changed is built under a new version dated by the tick.
    """
    try:
        timezone == "UTC" or zoneinfo.ZoneInfo(timezone)
    except (LookupError, ValueError, TypeError, OSError):
        reject("timezone", timezone, "a name such as 'Europe/Berlin'")
    targets = tuple(as_handles(steps, "steps"))
    return Automation(
        targets=targets, on=on, cron=cron, timezone=timezone, quiet_seconds=quiet_seconds, new_versions=new_versions
    )
