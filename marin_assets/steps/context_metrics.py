"""What the metrics and the progress of a `@step`'s shards come to, while it runs and in its summary."""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from marin_assets import visuals
from marin_assets.artifacts.graph.recipe import Progress
from marin_assets.steps.shard_report import ShardReport

OWN_KEYS = (
    "build_seconds",
    "build_time",
    "built_by",
    "bytes",
    "cached",
    "config",
    "file_count",
    "files",
    "path",
    "size",
    "version",
)
"""What the UI shows for every artifact, beside its summary."""
_PREVIEW, _TABLE, _RENAMED = "preview", "metrics_by_shard", "_logged"
_MOST_CURVES, _MOST_LINES, _MOST_IN_BAR = 24, 16, 4


def _key(name: str) -> str:
    """A name that means something else to the UI gets a suffix. No two names get one key."""
    is_taken = name in (*OWN_KEYS, _PREVIEW, _TABLE) or name.startswith("dagster")
    return name + _RENAMED if is_taken or name.endswith(("_url", "_curve", _RENAMED)) else name


def _names(shards: Collection[Mapping[str, Any]]) -> list[str]:
    return list(dict.fromkeys(name for values in shards for name in values))


def _combine(shards: Collection[Mapping[str, float]], count: int) -> dict[str, float]:
    """A count is to be added up and a rate to be averaged, and we cannot know which a metric is."""
    combined: dict[str, float] = {}
    for name in _names(shards):
        values, key = [each[name] for each in shards if name in each], _key(name)
        total = sum(values)
        combined |= {key: total} if count == 1 else {f"{key}/sum": total, f"{key}/mean": total / len(values)}
    return combined


def combine_progress(reports: Collection[Progress], count: int) -> Progress:
    """From the latest report of each shard that has made one. The others are taken to be of the average size."""
    total = round(sum(report.total for report in reports) * count / len(reports))
    values = _combine([report.values for report in reports], count)
    texts = {name: visuals.format_value(value) for name, value in itertools.islice(values.items(), _MOST_IN_BAR)}
    finite = {name: value for name, value in values.items() if math.isfinite(value)}
    return Progress(sum(report.done for report in reports), total, "items" if total else "", texts, finite)


def summarize(reports: Sequence[ShardReport]) -> dict[str, Any]:
    lasts = [report.values for report in reports]
    summary = {key: _stored(value) for key, value in _combine(lasts, len(reports)).items()}
    if len(reports) > 1 and (names := _names(lasts)):
        rows = ([shard, *(_stored(last.get(name)) for name in names)] for shard, last in enumerate(lasts))
        summary[_TABLE] = visuals.table(["shard", *names], rows)
    repeated = [name for name in _names(lasts) if any(len(report.curve(name)) > 1 for report in reports)]
    return summary | {f"{_key(name)}_curve": _chart(name, reports) for name in repeated[:_MOST_CURVES]}


def _stored(value: float | None) -> Any:
    """JSON has no NaN and no infinity."""
    return value if value is None or math.isfinite(value) else str(value)


def _chart(name: str, reports: Sequence[ShardReport]) -> visuals.Visual:
    curves = [(f"shard {shard}", report.curve(name)) for shard, report in enumerate(reports) if report.curve(name)]
    # A chart keeps five decimals, which is too few for a learning rate and too many for a count of FLOPs.
    power = math.floor(math.log10(max(1e-300, *(abs(y) for _, points in curves for _, y in points))))
    unit = 1 if -2 <= power <= 5 or power <= -300 else 10.0**power
    series = {label: [(x, y / unit) for x, y in points] for label, points in curves[:_MOST_LINES]}
    title = name if unit == 1 else f"{name} (in units of {unit:g})"
    return visuals.chart(series if len(reports) > 1 else {name: series["shard 0"]}, x="times logged", y=title)
