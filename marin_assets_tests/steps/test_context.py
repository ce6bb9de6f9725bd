"""`StepContext`: metrics, progress, checks and shards for a `@step`."""

import json
import os
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from marin_assets import MarinError, ResourceConfig, StepContext, step, storage, visuals
from marin_assets.artifacts.graph.recipe import Job, Progress, Rank
from marin_assets.artifacts.planning.reproduce import to_handles
from marin_assets.artifacts.user_code.modules import import_file
from marin_assets.compute import worker
from marin_assets.compute.placement import Compute
from marin_assets.compute.protocol import parse_line
from marin_assets.orchestration.building.events import Failed, Notice, ProgressReport
from marin_assets.orchestration.plans import format_plan
from marin_assets.steps.context_metrics import combine_progress
from marin_assets.steps.stored_types import STORED_TYPES
from marin_assets_tests.support.project import wait_until

CALLS = []


def replicas(count, **options):
    return ResourceConfig.with_cpu(replicas=count, **options)


def reports(run):
    return [event.progress for event in run.events if isinstance(event, ProgressReport)]


@step
def measured(output, *, context: StepContext):
    assert os.listdir(output) == []
    for number in range(5000):
        context.log(loss=np.float32(5000 - number), rate=1e-7 * number, flops=1e20)
    context.log(files=np.int64(3), with_url=2, broken=float("nan"))
    context.check("has_rows", np.True_, f"read with {os.environ['MY_TOKEN']}")
    for number in range(3):
        context.check("short" + "_enough", number != 1, f"row {number}", blocking=False)
    if context.shard:
        context.check(name="never_made", passed=False)


def test_metrics_and_checks_reach_the_run_the_record_and_the_ui(project, monkeypatch):
    from marin_assets.orchestration.assets.metadata import materialization_metadata

    monkeypatch.setenv("MY_TOKEN", "very-secret-value")
    run = project.build(handle := measured(name="a", version="dev"))
    last, record = reports(run)[-1], project.folder(handle).record()
    values = {"loss": 1, "rate": 1e-7 * 4999, "flops": 1e20, "files_logged": 3, "with_url_logged": 2}
    assert (last.done, last.total, last.unit, last.values) == (0, 0, "", values)
    assert len(reports(run)) < 2500
    assert {k: v for k, v in record.summary.items() if not visuals.visual_type(v)} == values | {"broken": "nan"}
    assert [key for key in record.summary if key.endswith("_curve")] == ["loss_curve", "rate_curve", "flops_curve"]
    assert record.summary["loss_curve"]["series"]["loss"][-1][0] == 5000
    assert record.summary["rate_curve"]["y"] == "rate (in units of 0.0001)"
    assert record.files == {}
    assert sorted(os.listdir(project.path(handle))) == [".marin", "artifact.json"]

    assert [check.name for check in handle.recipe.checks()] == ["has_rows", "never_made", "all_checks_passed"]
    assert record.checks["has_rows"]["passed"]
    assert "very-secret-value" not in json.dumps(record.checks)
    assert record.checks["short_enough"] == {"passed": False, "message": "row 1", "blocking": False}
    assert record.checks["all_checks_passed"]["message"] == "1 of 2 passed; short_enough failed"

    shown = materialization_metadata(project.plan(handle)["a"], 1.0)
    assert shown.keys() >= record.summary.keys()
    for own in shown.keys() - record.summary.keys():
        assert list(combine_progress([Progress(0, 0, "", values={own: 1})], 1).values) == [f"{own}_logged"]


@step(resume=True)
def parts(output, *, context: StepContext | None = None):
    CALLS.append(context.shard)
    Path(output, f"{context.shard}.txt").write_text(f"{CALLS} of {context.shards}")
    Path(output, "README").write_text("the same in all")
    context.log(rows=context.shard + 1)
    context.progress(10, 10)
    if context.shard == 2 and os.path.exists("fail"):
        raise ValueError("no luck")
    context.check("is_" + "fine", not os.path.exists("spoil"), "found a flaw")


def test_shards_take_turns_in_processes_of_their_own_and_resume(project, monkeypatch):
    monkeypatch.setattr(Compute, "workers", lambda self, handle: 2)
    handle = parts(name="a", version="dev", resources=replicas(3))
    assert handle.fingerprint == parts(name="a", version="dev").fingerprint
    flag = project.write("fail", "")
    assert "shard 2: ValueError: no luck" in project.error(handle)
    assert project.folder(handle).record() is None
    flag.unlink()

    last, record = reports(project.build(handle))[-1], project.folder(handle).record()
    assert (last.done, last.total, last.values) == (30, 30, {"rows/sum": 6, "rows/mean": 2})
    assert list(record.files) == ["0.txt", "1.txt", "2.txt", "README"]
    assert [(project.path(handle) / f"{n}.txt").read_text() for n in range(3)] == [f"[{n}] of 3" for n in range(3)]
    assert (record.summary["rows/sum"], record.summary["metrics_by_shard"]["rows"]) == (6, [[0, 1], [1, 2], [2, 3]])
    (again,) = to_handles({"a": record}, str(project.root / "code"), STORED_TYPES)
    assert (again.recipe.is_sharded, again.resources.replicas) == (True, 3)


def test_a_failed_blocking_check_stops_the_commit_and_its_work_is_not_resumed(project):
    flag, handle = project.write("spoil", ""), parts(name="a", version="dev")
    (failed,) = [event for event in project.try_build(handle).events if isinstance(event, Failed)]
    assert "check is_fine: found a flaw" in failed.message
    assert [name for name, result in failed.checks.items() if not result["passed"]] == ["is_fine", "all_checks_passed"]
    assert project.folder(handle).record() is None
    flag.unlink()
    assert project.build(handle).built == ["a"]


@step
def plain(output, *, context: str):
    Path(output, "context.txt").write_text(context)


def test_a_function_without_a_context_runs_once_with_a_warning(project):
    handle = plain(name="a", version="dev", context="mine", resources=replicas(3))
    after = plain(name="b", version="dev", context=handle, resources=replicas(2))
    assert "takes_context" not in handle.canonical
    plan = format_plan(list(project.plan(after).values()))
    assert [plan.count(f"warning: it asks for replicas={count}, but runs once") for count in (3, 2)] == [1, 1]
    notices = [event.text for event in project.build(handle).events if isinstance(event, Notice)]
    assert sum("replicas=3, but runs once" in text for text in notices) == 1
    assert (project.path(handle) / "context.txt").read_text() == "mine"


@step(resume=True)
def writes(output, *, names: list[str], context: StepContext):
    CALLS.append((context.shard, sorted(os.listdir(output))))
    (path := Path(output, names[context.shard])).parent.mkdir(exist_ok=True)
    path.write_text(str(context.shard))
    if os.path.exists("stop"):
        context.check("before_the_stop", False)
        raise InterruptedError


@pytest.fixture(params=["disk", "bucket"])
def attempt(request, project):
    """Does what a step's workers do, in this process and always on the same work folder."""
    work = str(project.root / "work") if request.param == "disk" else f"memory://{uuid.uuid4().hex}/work"

    def run(*names, only=None):
        CALLS.clear()
        recipe, resources = writes(name="a", version="dev", names=list(names)).recipe, replicas(len(names))
        jobs = [Job("a", "dev", work, {}, {}, resources, id, Rank(index), {}, "") for index in range(len(names))]
        for job in jobs if only is None else [jobs[only]]:
            recipe.build_share(job)
        recipe.build(jobs[0])
        return [name for name in storage.list_files(work) if not name.startswith(".")], recipe.run_checks(jobs[0])

    yield run
    storage.remove(work)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["x", "x"], "shards 0 and 1 both wrote x, with different content"),
        (["x/y", "x"], "x is a file in shard 1 and a folder in shard 0"),
        (["x", ".marin-shards/y"], "a name that the store keeps for itself"),
    ],
)
def test_shards_cannot_overwrite_each_other(attempt, names, message):
    with pytest.raises(MarinError, match=message):
        attempt(*names)


def test_a_resumed_shard_keeps_its_files_and_failed_checks_unless_the_number_of_shards_changed(attempt, project):
    flag = project.write("stop", "")
    with pytest.raises(InterruptedError):
        attempt("a", "b/c", only=1)
    flag.unlink()
    files, checks = attempt("a", "b/c")
    assert (files, CALLS) == (["a", "b/c"], [(0, []), (1, ["b"])])
    assert checks["before_the_stop"] == {"passed": False, "message": "failed (shard 1)", "blocking": True}
    assert (attempt("a", "b/c"), CALLS) == ((files, checks), [])

    files, checks = attempt("b", "d", "e")
    assert (files, list(checks), CALLS) == (["b", "d", "e"], ["all_checks_passed"], [(0, []), (1, []), (2, [])])
    assert (attempt("a", "b/c")[0], CALLS) == (["a", "b/c"], [(0, []), (1, [])])


@pytest.mark.parametrize("future", ["", "from __future__ import annotations"])
@pytest.mark.parametrize(
    ("imports", "annotation", "is_ours"),
    [
        ("from marin_assets import StepContext", "StepContext", True),
        ("from marin_assets import StepContext", "'StepContext | None'", True),
        ("from marin_assets import StepContext as Context", "typing.Optional['Context']", True),
        ("import marin_assets as ma", "typing.Annotated[ma.StepContext, 1]", True),
        ("if typing.TYPE_CHECKING: from marin_assets import StepContext as Context", "'Context | None'", True),
        ("if typing.TYPE_CHECKING: import marin_assets", "'marin_assets.StepContext'", True),
        ("if typing.TYPE_CHECKING: from elsewhere import StepContext", "'StepContext'", False),
        ("class StepContext: pass", "StepContext", False),
        ("from marin_assets import StepContext", "list[StepContext]", False),
        ("", "'the words around it'", False),
    ],
)
def test_only_our_annotation_asks_for_a_context(project, future, imports, annotation, is_ours):
    header = f"{future}\nimport typing\nfrom marin_assets import step\n{imports}\n"
    code = f"{header}@step\ndef own(output, other: 'Unknown' = 1, context: {annotation} = None): pass\n"
    own = import_file(str(project.write(f"own_{uuid.uuid4().hex}.py", code))).own
    handle = own(name="a", version="dev")
    assert (handle.recipe.takes_context, "takes_context" in handle.canonical) == (is_ours, is_ours)


def context_first(context: StepContext, output):
    pass


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: parts(name="a", version="dev", context=1), "leave out `context`"),
        (lambda: step(context_first)(name="a", version="dev"), "must take the output folder first"),
        (lambda: StepContext().log(loss="low"), "the metric loss must be a single number"),
        (lambda: StepContext().log(loss=np.zeros(2)), "the metric loss must be a single number"),
        (lambda: StepContext().log(**{"a\nb": 1}), "a metric's name must be one line"),
        (lambda: StepContext().progress(0.5, 1), "two whole numbers"),
        (lambda: StepContext().progress(-1, 1), "two whole numbers"),
        (lambda: StepContext().check("has rows", True), "letters, digits and underscores"),
        (lambda: StepContext().check("files_intact", True), "the name of a built-in check"),
        (lambda: StepContext().check("build_succeeded", True), "the name of a built-in check"),
        (lambda: StepContext().check("a", True, blocking="no"), "blocking must be True or False"),
        (lambda: StepContext(2, 2), "shard must be an integer from 0 to 1"),
    ],
)
def test_a_wrong_call_names_its_cause(call, message):
    with pytest.raises(MarinError, match=message):
        call()


def test_threads_may_log_scalars_of_jax():
    import jax.numpy as jnp

    context, half = StepContext(), jnp.bfloat16(0.5)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: context.log(loss=half, self=True), range(100)))
    report = context._reporter.report
    assert (report.values, report.counts) == ({"loss": 0.5, "self": 1}, {"loss": 100, "self": 100})


def test_a_report_that_was_held_back_is_written_while_the_step_is_silent(capfd):
    writer, lines = worker._ProgressWriter(is_first=True), []
    for loss in (3, 2, 1):
        writer.report(Progress(0, 0, "", values={"loss": loss}))

    def is_written():
        lines.extend(capfd.readouterr().out.splitlines())
        return parse_line(lines[-1])[1].values == {"loss": 1}

    assert wait_until(is_written)
