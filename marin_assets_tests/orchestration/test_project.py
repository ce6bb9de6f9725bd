"""Our assets inside someone else's Dagster project."""

import json
import os
import signal
import time
from pathlib import Path

import dagster as dg
import pytest

from marin_assets import MarinError, adopt, automate, dagster_definitions
from marin_assets_tests.manual.test_examples import blocks
from marin_assets_tests.orchestration.test_dagster import materialize
from marin_assets_tests.orchestration.test_steps import instance, last_check, steps  # noqa: F401
from marin_assets_tests.support.project import VERSION, wait_until
from marin_assets_tests.support.steps import fail_while, shout, write
from marin_assets_tests.support.text import sentences


@dg.asset(key=["exports", "notes"])
def notes():
    Path("notes.txt").write_text("exported")


@dg.asset(ins={"path": dg.AssetIn(["text", "loud"])})
def deployed(path: str):
    return Path(path, "data.txt").read_text()


def merged(version="dev", **theirs):
    loud = shout(name="text/loud", version=version, source=adopt("raw/notes", "notes.txt", version))
    ours = dagster_definitions(loud, deps={"raw/notes": [notes]})
    return dg.Definitions.merge(ours, dg.Definitions(assets=[notes, deployed], **theirs))


def test_their_asset_feeds_ours_and_another_gets_a_path_that_is_never_stale(project, instance):  # noqa: F811
    result = materialize(merged(), instance)
    assert result.output_for_node("deployed") == "EXPORTED"
    assert set(steps(instance)) == {"exports__notes", "raw__notes", "text__loud", "deployed"}
    assert materialize(merged(), instance, selection=[deployed]).output_for_node("deployed") == "EXPORTED"
    project.write("notes.txt", "edited")
    (failure,) = materialize(merged(), instance, selection=[deployed]).get_step_failure_events()
    assert "text/loud@dev cannot be loaded" in failure.step_failure_data.error.to_string()


@pytest.mark.parametrize("version", [VERSION, "dev"])
def test_their_asset_gets_the_version_that_an_automation_built(project, instance, version):  # noqa: F811
    project.write("notes.txt", "first")
    assert materialize(merged(version), instance, selection=["text/loud"]).success
    project.write("notes.txt", "second")
    tags = {"marin/versions": json.dumps(dict.fromkeys(["raw/notes", "text/loud"], "2031.01.01"))}
    assert materialize(merged(version), instance, selection=["text/loud"], tags=tags).success
    assert materialize(merged(version), instance, selection=[deployed]).output_for_node("deployed") == "SECOND"


@pytest.mark.parametrize("fault", [None, "inner op", "check of an ancestor"])
def test_an_unselected_ancestor_waits_for_their_selected_asset(project, instance, fault):  # noqa: F811
    late = {"dagster/priority": -1}

    @dg.asset(op_tags=late)
    def table(): ...

    @dg.asset_check(asset=table, blocking=True)
    def is_sane():
        return dg.AssetCheckResult(passed=fault != "check of an ancestor")

    @dg.op
    def fetch(table):
        assert fault != "inner op"
        return "new"

    @dg.op
    def save(text):
        Path("notes.txt").write_text(text)

    @dg.graph_asset(key=["exports", "notes"])
    def export(table):
        return save(fetch(table))

    project.write("notes.txt", "old")
    loud = shout(name="text/loud", version="dev", source=adopt("raw/notes", "notes.txt", "dev"))
    ours = dagster_definitions(loud, deps={"raw/notes": ["exports/notes", "données/extérieures"]})
    definitions = dg.Definitions.merge(ours, dg.Definitions(assets=[table, is_sane, export]))
    selection = dg.AssetSelection.all() - dg.AssetSelection.assets(["raw", "notes"])
    assert materialize(definitions, instance, selection=selection).success == (not fault)
    assert [file.read_text() for file in project.path(loud).glob("data.txt")] == ([] if fault else ["NEW"])


def test_a_missing_parent_is_built_although_its_checks_are_selected(project, instance):  # noqa: F811
    loud = shout(name="text/loud", version="dev", source=write(name="raw/a", version="dev"))
    selection = dg.AssetSelection.assets(["text", "loud"]) | dg.AssetSelection.all_asset_checks()
    assert materialize(dagster_definitions(loud), instance, selection=selection).success
    assert project.folder(loud).record() and last_check(instance, "raw/a", "files_intact").passed


def test_a_selected_ancestor_that_another_step_builds_is_reported_once(project, instance):  # noqa: F811
    last = shout(
        name="a/last", version="dev", source=shout(name="b", version="dev", source=write(name="z/a", version="dev"))
    )
    assert materialize(dagster_definitions(last), instance, selection=["z/a", "a/last"]).success
    (record,) = instance.fetch_materializations(dg.AssetKey(["z", "a"]), limit=9).records
    assert record.asset_materialization.metadata["cached"].value is False


SAVES_SLOWLY = """
    import os, signal, time
    from pathlib import Path
    from marin_assets import dagster_definitions, step

    @step
    def slow(output):
        signal.signal(signal.SIGTERM, lambda *_: Path("asked").touch())
        Path("started").touch()
        while not os.path.exists("may-save"):
            time.sleep(0.05)
        Path("saved").touch()
        raise KeyboardInterrupt

    defs = dagster_definitions(slow(name="x/slow", version="dev"))
"""


@pytest.mark.slow
def test_one_ctrl_c_lets_a_worker_save_under_the_default_executor(project):
    project.write("team.py", SAVES_SLOWLY)
    log = project.root / "run.log"
    run = project.start_logged(log, "dagster", "asset", "materialize", "-f", "team.py", "--select", "*")
    wait_until((project.root / "started").exists)
    os.killpg(run.pid, signal.SIGINT)
    wait_until(lambda: (project.root / "asked").exists() and "forwarding to active child" in log.read_text())
    time.sleep(1)  # Nothing shows when the forwarded interrupt has arrived.
    project.write("may-save", "")
    run.wait(60)
    assert (project.root / "saved").exists()


def test_their_retry_policy_and_pools_apply(project, instance):  # noqa: F811
    project.write("flag", "")
    loud = shout(name="text/loud", version="dev", source=fail_while(name="raw/a", version="dev", flag="flag"))
    job = dg.define_asset_job("theirs", "text/loud", op_retry_policy=dg.RetryPolicy(max_retries=1))
    definitions = dg.Definitions.merge(dagster_definitions(loud), dg.Definitions(jobs=[job]))
    assert not definitions.resolve_job_def("theirs").execute_in_process(instance=instance, raise_on_error=False).success
    assert len(project.store.folder("raw/a", "dev").attempts()) == 2
    assert {each.op.pool for each in definitions.assets} == {"marin_step"}


def test_it_sets_no_executor_takes_no_common_key_and_two_sets_merge(project):
    parse = dg.AssetSelection.from_string.__func__
    first = dagster_definitions(automate(write(name="a", version="dev"), cron="@daily"), prefix=project.root / "other")
    second = dagster_definitions([[write(name="b", version="dev")]])
    theirs = dg.Definitions(resources={"io_manager": dg.mem_io_manager}, executor=dg.in_process_executor)
    both = dg.Definitions.merge(first, second, theirs)
    dg.Definitions.validate_loadable(both)
    assert dg.AssetSelection.from_string.__func__ is parse
    assert all(key.startswith("marin_assets_") for key in first.resources)
    assert [schedule.name for schedule in both.schedules] == ["a_on_schedule"]
    assert both.resolve_implicit_global_asset_job_def().execute_in_process().success
    assert [path.name for path in (project.root / "other/users/tester").iterdir()] == ["a"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"deps": {"raw/note": ["x"]}}, "Did you mean raw/notes"),
        ({"deps": {"raw/notes": [3]}}, "an asset key such as"),
        ({"deps": {"raw/notes": ["raw/notes"]}}, "which is a step"),
        ({"deps": ["x"]}, "a dict from our names"),
        ({"cluster": "nowhere"}, "there is no cluster nowhere"),
        ({"prefix": 3}, "a folder or a bucket"),
    ],
)
def test_bad_arguments_are_named(project, options, message):
    with pytest.raises(MarinError, match=message):
        dagster_definitions(write(name="raw/notes", version="dev"), **options)


@pytest.mark.slow
def test_the_worked_project_of_the_manual_runs_under_the_default_executor(project, small_tokenizer, monkeypatch):
    source = blocks("dagster", "python")[0].replace("openai-community/gpt2", str(small_tokenizer))
    project.write("support/definitions.py", source)
    project.write("support/__init__.py", "")
    project.write("tickets.txt", "\n".join(sentences(200)))
    (home := project.root / "home").mkdir()
    monkeypatch.setenv("DAGSTER_HOME", str(home))
    output = project.command("dagster", "asset", "materialize", "-m", "support.definitions", "--select", "*")
    assert "multiprocess executor" in output
    assert (project.root / "serving" / "model.safetensors").exists()


SWEEP = """
    import dagster as dg
    from marin_assets import *

    cache = tokenized("tokenized/a", "stories.txt", "{tokenizer}", "dev")
    base = train_lm(
        "checkpoints/a", "dev", model=LlamaConfig(32, 16, 16, 2, 2, 1), datasets={{cache: 1}}, batch_size=2,
        num_train_steps=5,
    )
    table = sweep("sweeps/a", base, {{"optimizer.learning_rate": {{"sane": 1e-3, "wild": 1e30}}}})
    defs = dagster_definitions(table)

    def build():
        return table
"""


@pytest.mark.slow
@pytest.mark.parametrize("location", [["-f", "exp.py"], ["-m", "marin_assets.definitions"]], ids=["theirs", "ours"])
def test_a_table_builds_when_a_selected_point_fails(project, instance, small_tokenizer, monkeypatch, location):  # noqa: F811
    project.write("stories.txt", "\n".join(sentences(30)))
    project.write("exp.py", SWEEP.format(tokenizer=small_tokenizer))
    monkeypatch.setenv("DAGSTER_HOME", str(project.root / ".dagster"))
    monkeypatch.setenv("MARIN_EXPERIMENTS", "exp.py")
    project.command("dagster", "asset", "materialize", *location, "--select", "*", status=1)
    assert sorted(steps(instance).values()) == ["FAILURE", "SUCCESS", "SUCCESS"]
    assert len(project.store.folder("checkpoints/a/learning_rate-wild", "dev").attempts()) == 1
    assert project.store.folder("sweeps/a", "dev").record().missing_inputs == ["checkpoints/a/learning_rate-wild"]
    assert instance.get_latest_materialization_event(dg.AssetKey(["sweeps", "a"]))


@pytest.mark.slow
def test_the_component_loads_in_a_dg_project(project, monkeypatch):
    project.write(
        "pyproject.toml",
        '[project]\nname="lab"\n[tool.dg]\ndirectory_type="project"\n[tool.dg.project]\nroot_module="lab"\n',
    )
    project.write("lab/__init__.py", "")
    project.write("lab/defs/__init__.py", "")
    project.write(
        "lab/definitions.py",
        """
        from pathlib import Path
        import dagster as dg

        defs = dg.load_from_defs_folder(project_root=Path(__file__).parent.parent)
        """,
    )
    project.write(
        "lab/defs/theirs.py",
        """
        from pathlib import Path
        import dagster as dg

        @dg.asset(key=["exports", "tickets"])
        def tickets():
            Path("tickets.txt").write_text("help")
        """,
    )
    project.write(
        "lab/defs/tickets/tickets.py",
        """
        from pathlib import Path
        from marin_assets import adopt, step

        @step
        def loud(output, *, source):
            Path(output, "data.txt").write_text(Path(source).read_text().upper())

        def build():
            return loud(name="tokenized/tickets", version="dev", source=adopt("raw/tickets", "tickets.txt", "dev"))
        """,
    )
    project.write(
        "lab/defs/tickets/defs.yaml", blocks("dagster", "yaml")[0].replace("tokenized/tickets", "raw/tickets")
    )
    monkeypatch.setenv("PYTHONPATH", str(project.root))
    project.command("dg", "launch", "--assets", "*")
    assert (project.root / "store/users/tester/tokenized/tickets/dev/data.txt").read_text() == "HELP"
