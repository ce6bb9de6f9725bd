import shutil
import sys

import dagster as dg
import pytest

from marin_assets import MarinError, StepRunner, dagster_definitions, lower
from marin_assets.orchestration.assets.folder_globs import translate
from marin_assets_tests.support.project import BIN, CHECKOUT, VERSION
from marin_assets_tests.support.steps import execute, shout, write

EXPERIMENT = """
    from pathlib import Path
    from marin_assets import step

    @step
    def make(output, *, text, source=None):
        Path(output, "out.txt").write_text(text)

    def build():
        raw = make(name="raw/a", version="dev", text="raw")
        tokens = make(name="tokenized/a", version="dev", text="tokens", source=raw)
        names = ["checkpoints/lr-0.1", "checkpoints/lr_0_1"]
        runs = [make(name=name, version="dev", text="x", source=tokens) for name in names]
        return [*runs, make(name="other", version="dev", text="other")]
"""


def latest(project, name):
    with dg.DagsterInstance.from_config(str(project.root / ".dagster")) as instance:
        event = instance.get_latest_materialization_event(dg.AssetKey(name.split("/")))
    return event and event.asset_materialization


def materialize(definitions, instance, **options):
    """With Dagster's own in-process executor."""
    resources = definitions.resources
    return dg.materialize(definitions.assets, resources=resources, instance=instance, raise_on_error=False, **options)


def test_a_script_runs_through_dagster_and_the_store_outlives_its_database(project):
    first = write(name="raw/a", version=VERSION)
    last = shout(name="text/b", version=VERSION, source=first)
    assert StepRunner().run([lower(last)]) == [str(project.path(last))]
    for handle in (first, last):
        event = latest(project, handle.name)
        assert event.metadata["cached"].value is False
        assert event.tags["dagster/data_version"] == project.folder(handle).record().digest
    with dg.DagsterInstance.from_config(str(project.root / ".dagster")) as instance:
        assert not instance.telemetry_enabled
        assert [run.run_id for run in instance.get_runs()] == [project.folder(last).record().provenance["dagster_run"]]
    shutil.rmtree(project.root / ".dagster")
    StepRunner().run(last)
    assert [latest(project, name).metadata["cached"].value for name in ("raw/a", "text/b")] == [True, True]


def test_a_failure_raises_one_short_error(project):
    handle = execute(name="a", version=VERSION, code="raise ValueError('no good')")
    with pytest.raises(MarinError, match=r"^a@2026.06.28: ValueError: no good .*\nLog: \S+$"):
        StepRunner().run([handle])
    with pytest.raises(MarinError, match="failed before"):
        StepRunner().run([handle], force_run_failed=False)
    assert latest(project, "a") is None


def test_a_dry_run_writes_nothing(project, capsys):
    StepRunner().run([write(name="a", version=VERSION)], dry_run=True)
    assert f"build    a@{VERSION}" in capsys.readouterr().out
    assert list(project.root.iterdir()) == []


def test_the_dagster_command_works_as_documented(project):
    project.write("exp.py", EXPERIMENT)
    for name in ("local.env", "dagster.yaml"):
        shutil.copy(CHECKOUT / name, project.root)
    command = f"MARIN_EXPERIMENTS=exp.py; source local.env; {BIN}/dagster asset materialize --select checkpoints/*"
    project.command("bash", "-ec", command)
    built = {entry["name"] for entry in project.cli_json("ls")}
    assert built == {"raw/a", "tokenized/a", "checkpoints/lr-0.1", "checkpoints/lr_0_1"}
    assert all(latest(project, name) for name in built)


@pytest.mark.parametrize("selection", ["*", "checkpoints/a*", "*checkpoints/a", 'key:"checkpoints/*"', "group:raw"])
def test_other_selections_keep_their_meaning(selection):
    assert translate(selection) == selection


def test_code_versions_change_for_an_edited_asset_and_its_descendants_alone(project):
    def versions(**arguments):
        root = write(name="root", version="dev")
        middle = write(name="middle", version="dev", note=root, **arguments)
        leaf = shout(name="leaf", version="dev", source=middle)
        return {spec.key.path[0]: spec.code_version for spec in dagster_definitions(leaf).resolve_all_asset_specs()}

    before, after = versions(), versions(text="edited")
    assert {name for name in before if before[name] != after[name]} == {"middle", "leaf"}


def test_inputs_with_look_alike_names_stay_apart(project):
    runs = [write(name=name, version="dev") for name in ("lr-0.1", "lr_0_1", "lr/0.1", "lr__0.1")]
    StepRunner().run([write(name="all", version="dev", note=runs)])
    assert all(latest(project, handle.name) for handle in runs)


def test_the_code_location_loads_the_laptop_experiments_without_jax(project):
    code = """
        import sys
        import dagster as dg
        from marin_assets.definitions import defs
        dg.Definitions.validate_loadable(defs)
        specs = defs.resolve_all_asset_specs()
        assert all(spec.description and spec.group_name and spec.kinds and spec.code_version for spec in specs)
        links = [spec.metadata["dagster/code_references"].code_references[0] for spec in specs]
        assert all("(" in open(link.file_path).readlines()[link.line_number - 1] for link in links)
        assert all("/experiments/" in link.file_path for link in links)
        print("jax" in sys.modules, *sorted(spec.key.to_user_string() for spec in specs))
    """
    output = project.command(sys.executable, project.write("load.py", code)).split()
    assert output[0] == "False"
    assert {"raw/tinystories", "tokenized/tinystories", "checkpoints/marin-nano-tinystories"} < set(output)
    assert {"raw/python-prose", "checkpoints/quickstart", "evals/quickstart"} < set(output)
