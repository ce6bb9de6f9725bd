"""`StepContext`: what a `@step` tells us while it runs, and which shard it is."""

import numbers
from typing import Any, SupportsFloat

from marin_assets.errors import ConfigError
from marin_assets.fields import reject, suggests_keywords, to_integer
from marin_assets.steps.context_checks import RESERVED_CHECKS, is_check_name
from marin_assets.steps.shard_report import Reporter

_LONGEST_METRIC_NAME = 100


def _scalar(value: Any) -> Any:
    """A scalar of NumPy, JAX or PyTorch as Python's own."""
    return value.item() if getattr(value, "ndim", None) == 0 else value


def _metric(name: str, value: Any) -> float:
    if not (name.strip() and name.isprintable() and len(name) <= _LONGEST_METRIC_NAME):
        reject("a metric's name", name, f"one line of 1 to {_LONGEST_METRIC_NAME} characters")
    number = _scalar(value)
    if hasattr(number, "ndim") or not isinstance(number, SupportsFloat):
        reject(f"the metric {name}", value, "a single number")
    return int(number) if isinstance(number, numbers.Integral) and abs(int(number)) < 2**63 else float(number)


@suggests_keywords
class StepContext:
    """Metrics, progress, checks and shards for a `@step`.

    A step gets one if it has a parameter that is named `context` and annotated `StepContext`. Its function is then
    called once for each of its resources' `replicas`. Threads may share a context; other processes may not.
    Make one yourself only to call a step's code in a test, where it reports to nobody.

    Args:
        shard: Which of the calls this is, from 0.
        shards: How many calls there are: the step's `replicas`, on any machine.

    Example:
        from pathlib import Path

        @step
        def squares(output: str, *, count: int, context: StepContext) -> None:
            mine = range(count)[context.shard :: context.shards]
            Path(output, f"{context.shard}.txt").write_text("".join(f"{n * n}\\n" for n in mine))
            context.log(rows=len(mine))

        table = squares(name="squares", version="dev", count=100, resources=ResourceConfig.with_cpu(replicas=4))
    """

    def __init__(self, shard: int = 0, shards: int = 1) -> None:
        if (to_integer(shards) or 0) < 1:
            reject("shards", shards, "a positive integer")
        if to_integer(shard) not in range(int(shards)):
            reject("shard", shard, f"an integer from 0 to {int(shards) - 1}")
        self.shard, self.shards = int(shard), int(shards)
        self._reporter = Reporter()

    def log(self, /, **metrics: Any) -> None:
        """Show numbers while the step runs. The record keeps the last of each, and a curve if there were several.

        Args:
            **metrics: Numbers by name. Scalars of NumPy, JAX and PyTorch count, and so does NaN.

        Example:
            def count_rows(rows: list[str], context: StepContext) -> None:
                context.log(rows=len(rows), longest=max(map(len, rows)))
        """
        self._reporter.log({name: _metric(name, value) for name, value in metrics.items()})

    def progress(self, done: int, total: int) -> None:
        """Say how far this shard has come, for the progress bar and the time left.

        Args:
            done: How many items it has finished.
            total: How many it has in all. The counts of all shards are added up.

        Example:
            def read_all(files: list[str], context: StepContext) -> None:
                for done, file in enumerate(files, 1):
                    context.progress(done, len(files))
        """
        counts = [to_integer(_scalar(count)) for count in (done, total)]
        if counts[0] is None or counts[1] is None or min(counts[0], counts[1]) < 0:
            reject("progress", (done, total), "two whole numbers that are not negative")
        # A total is often an estimate, which is no reason to fail a step.
        self._reporter.progress(counts[0], max(counts[0], counts[1]))

    def check(self, name: str, passed: Any, message: str = "", *, blocking: bool = True) -> bool:
        """Record the result of a check. The function goes on either way.

        Args:
            name: Letters, digits and underscores. A name that is checked several times passes only if it always did.
            passed: Whether all is well.
            message: What was found, for the record and the UI.
            blocking: Whether a failure keeps the artifact from being committed. Otherwise it is a warning.

        Returns:
            Whether it passed.

        Example:
            def check_rows(rows: list[str], context: StepContext) -> None:
                context.check("has_rows", len(rows) > 0, f"{len(rows)} rows")
                context.check("no_repeats", len(set(rows)) == len(rows), blocking=False)
        """
        if not is_check_name(name):
            reject("a check's name", name, "made of letters, digits and underscores, such as 'has_rows'")
        if name in RESERVED_CHECKS:
            raise ConfigError(f"{name} is the name of a built-in check. Give yours another.")
        if not isinstance(_scalar(blocking), bool):
            reject("blocking", blocking, "True or False")
        self._reporter.check(name, bool(passed), str(message), bool(blocking))
        return bool(passed)


def reporting_context(shard: int, shards: int, reporter: Reporter) -> StepContext:
    context = StepContext(shard, shards)
    context._reporter = reporter
    return context
