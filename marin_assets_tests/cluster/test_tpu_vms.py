"""The real TPU client against a fake service, whose VMs run our start-up script. Every test ends with no slice left."""

import importlib.metadata
import json
import os
import re
import signal
import time

import psutil
import pytest
import yaml
from packaging.requirements import Requirement

from marin_assets import MarinError, storage
from marin_assets.compute.clusters import Cluster, Region
from marin_assets.compute.tpu.backend import TpuVms
from marin_assets.orchestration.settings import open_settings
from marin_assets_tests.cluster import experiments
from marin_assets_tests.cluster.experiments import folder, losses, write_step, write_training
from marin_assets_tests.cluster.rig import servers
from marin_assets_tests.cluster.rig.tpu_service import TpuService
from marin_assets_tests.support.project import CHECKOUT, HANG_SECONDS, wait_until
from marin_assets_tests.support.ui import Webserver
from marin_assets_tests.support.wheels import make_unbuildable, make_wheel

pytestmark = pytest.mark.cluster

ONE_CHIP = 'ResourceConfig.with_tpu("v6e-1")'
WRITE = 'Path(output, "data.txt").write_text("done")'
SLEEP = 'print("working", flush=True); time.sleep(600)'


@pytest.fixture(scope="session")
def vm_cache(tmp_path_factory):
    """VMs share their disk's cache, so only the first installs anything."""
    return tmp_path_factory.mktemp("vm-cache")


@pytest.fixture(scope="session")
def libtpu(tmp_path_factory):
    """An empty wheel of the version that JAX asks for. A fake VM computes on the CPU, and never loads the library."""
    (wanted,) = [each for each in map(Requirement, importlib.metadata.requires("jax")) if each.name == "libtpu"]
    # Higher than any release that JAX accepts, so that uv prefers it to the index's.
    version = next(iter(wanted.specifier)).version.replace("*", "999")
    return make_wheel(tmp_path_factory.mktemp("wheels"), "libtpu", version, {})


@pytest.fixture
def service(project, bucket, minio, vm_cache, libtpu, tmp_path, monkeypatch):
    monkeypatch.setenv("UV_FIND_LINKS", ",".join(filter(None, [str(libtpu.parent), os.environ.get("UV_FIND_LINKS")])))
    with TpuService(tmp_path / "vms", vm_cache) as service:
        regions = {"us-central1": {"prefix": bucket}, "europe-west4": {"prefix": f"{bucket}/europe"}}
        cluster = {"backend": "tpu-vm", "project": "made-up", "regions": regions, "wait_minutes": 5}
        cluster["endpoints"] = {"tpu": service.url, "secrets": service.url}
        project.write(".marin.yaml", yaml.safe_dump({"env": minio, "clusters": {"tpus": cluster}}, sort_keys=False))
        monkeypatch.setenv("MARIN_CLUSTER", "tpus")
        monkeypatch.setenv("MARIN_LEASE_SECONDS", "12")
        yield service
        assert not service.violations
        assert not service.resources


def set_wait(project, minutes):
    path = project.root / ".marin.yaml"
    path.write_text(path.read_text().replace("wait_minutes: 5", f"wait_minutes: {minutes}"))


def recorded(project):
    folder = storage.join(project.store.prefix, ".locks", ".tpus")
    return [storage.join(folder, name) for name in storage.list_files(folder)]


def start_run(project, experiment, until):
    log = project.root / "run.log"
    run = project.start_logged(log, "marin-assets", "run", experiment)
    is_reached = (lambda: until in log.read_text()) if isinstance(until, str) else until
    wait_until(lambda: run.poll() is not None or is_reached(), 2 * HANG_SECONDS, pause=0.1, longest_pause=0.1)
    assert run.poll() is None, log.read_text()
    return run, log


def test_two_hosts_train_together_and_a_preempted_run_ends_like_an_unbroken_one(project, service, small_tokenizer):
    resources = 'ResourceConfig.with_tpu("v4-16", spot=True)'
    project.command("marin-assets", "run", write_training(project, small_tokenizer, "unbroken", resources, steps=300))
    assert folder(project, "checkpoints/unbroken").record().summary["devices"] == "2 x cpu"
    assert len(service.created) == 1  # Tokenizing needs no TPU.
    assert "spot" in service.created[0].request
    assert not service.resources

    experiment = write_training(project, small_tokenizer, "broken", resources, steps=300)
    run, log = start_run(project, experiment, lambda: experiments.has_saved(project, "broken"))
    service.preempt()
    assert run.wait(2 * HANG_SECONDS) == 0, log.read_text()
    assert re.search(r"resuming: the TPU \S+ was preempted", log.read_text())
    assert [each.status for each in folder(project, "checkpoints/broken").attempts()] == ["interrupted", "succeeded"]
    assert losses(project, "broken") == losses(project, "unbroken")
    assert losses(project, "broken")[-1] < losses(project, "broken")[0] - 2
    assert set(service.deleted_by.values()) == {"coordinator"}
    assert not recorded(project)
    assert not service.secrets


def test_two_slices_train_together(project, service, small_tokenizer, monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    resources = 'ResourceConfig.with_tpu("v6e-1", slice_count=2)'
    project.cli("run", write_training(project, small_tokenizer, "sliced", resources, steps=20))
    assert folder(project, "checkpoints/sliced").record().summary["devices"] == "2 x cpu"
    assert service.created[0].spec.multislice_params.node_count == 2
    assert any("/jit_train_step-" in name for name in storage.list_files(storage.join(project.store.cache, "jax")))


def test_code_dependencies_and_variables_arrive_and_no_secret_is_left_anywhere(project, service, bucket, monkeypatch):
    secrets = {"WANDB_API_KEY": "made-up-wandb-key", "HF_TOKEN": "made-up-hub-token"}
    for name, value in {**secrets, "UNRELATED": "stays here"}.items():
        monkeypatch.setenv(name, value)
    wheel = experiments.write_wheel(project)
    extras = f'[project.optional-dependencies]\ntpu = ["greeting @ {wheel.as_uri()}"]\ngpu = ["absent"]'
    project.write("pyproject.toml", f'[project]\nname = "mine"\ndependencies = ["marin-assets"]\n{extras}')
    project.write("words/list.txt", "a file of the project")
    project.write("notes.txt", "my key is made-up-wandb-key")
    project.write(".env", "OTHER_TOKEN=made-up-other-token")
    body = (
        "import greeting, importlib.metadata as m; print(os.environ['SERVICE_KEY'], argument); "
        "found = [greeting.TEXT, open('words/list.txt').read(), m.version('libtpu'), argument[::-1], os.listdir()]; "
        "Path(output, 'found.json').write_text(json.dumps([*found, {k: v[::-1] for k, v in os.environ.items()}]))"
    )
    experiment = write_step(project, body, ONE_CHIP, argument="'Bearer ' + os.environ['HF_TOKEN']")
    service.holds_provisioning = True
    run = project.start("marin-assets", "run", experiment, "-e", "SERVICE_KEY", "made-up-service-key")
    wait_until(lambda: service.states() == ["PROVISIONING"])
    seen = experiments.everything_in(bucket)
    assert b"a file of the project" in seen
    service.holds_provisioning = False
    output = run.communicate(timeout=400)[0]
    assert run.returncode == 0, output
    assert "[hidden] Bearer [hidden]" in output
    assert "notes.txt (holds the value of WANDB_API_KEY)" in output

    *found, files, variables = storage.read_json(folder(project, "raw/work").path + "/found.json")
    assert [*found[:2], found[3][::-1]] == [
        "hello from a dependency",
        "a file of the project",
        "Bearer made-up-hub-token",
    ]
    assert {".env", ".marin.yaml", "notes.txt"}.isdisjoint(files)
    secrets |= {"SERVICE_KEY": "made-up-service-key", "AWS_SECRET_ACCESS_KEY": os.environ["AWS_SECRET_ACCESS_KEY"]}
    assert {name: variables[name][::-1] for name in secrets} == secrets
    assert {"UNRELATED", "OTHER_TOKEN", "MARIN_CLUSTER"}.isdisjoint(variables)
    seen += experiments.everything_in(bucket) + output.encode() + str(service.created[0].request).encode()
    seen += b"".join(log.read_bytes() for log in project.root.parent.glob("vms/*/serial.log"))
    assert not [value for value in [*secrets.values(), "made-up-other-token"] if value.encode() in seen]
    assert not service.secrets


@pytest.mark.parametrize(
    ("body", "message"), [("raise ValueError('no luck')", "no luck"), ("os._exit(0)", "status 0 and left no result")]
)
def test_a_step_that_fails_releases_its_slice(project, service, body, message):
    assert message in project.cli("run", write_step(project, body, ONE_CHIP), status=1)
    assert len(service.created) == 1
    assert folder(project, "raw/work").record() is None


def test_a_vm_that_cannot_start_the_worker_says_why(project, service):
    output = project.cli("run", write_step(project, WRITE, ONE_CHIP), "-e", "PYTHONHOME", "/absent", status=1)
    assert "its TPU VM could not run it" in output


def test_a_vm_that_cannot_install_says_what_failed_and_why(project, service, tmp_path):
    service.cache = tmp_path / "empty-disk"
    override = project.write("../override.txt", f"libtpu @ {make_unbuildable(tmp_path / 'libtpu').as_uri()}")
    output = project.cli("run", write_step(project, WRITE, ONE_CHIP), "-e", "UV_OVERRIDE", override, status=1)
    assert re.search(r"(?s)could not run it: uv ended with status 1:.*Failed to build `libtpu.*no compiler", output)
    assert len(output) < 10_000


def test_a_zone_without_capacity_falls_back_to_the_next(project, service):
    service.full = {"us-central1-a"}
    assert "no v6e-1 in us-central1-a: There is no more capacity" in project.cli(
        "run", write_step(project, WRITE, ONE_CHIP)
    )
    assert [resource.zone for resource in service.created] == ["us-central1-a", "us-central1-b"]


@pytest.mark.parametrize(("refusing", "denied"), [(7, None), (400, None), (None, "us-central1-a")])
def test_a_zone_that_refuses_does_not_end_the_search(project, service, refusing, denied):
    service.refusing, service.denied, service.full = {"us-central1-a": refusing}, denied, {"us-central1-b"}
    set_wait(project, 0.01)
    output = project.cli("run", write_step(project, WRITE, ONE_CHIP), status=1)
    assert "no zone had a v6e-1" in output
    assert [resource.zone for resource in service.created] == ["us-central1-b"]
    assert not recorded(project)


def test_a_refusal_by_every_zone_fails_at_once(project, service):
    service.refusing = {"us-central1-a": 403, "us-central1-b": 7}
    output = project.cli("run", write_step(project, WRITE, ONE_CHIP), status=1)
    assert re.search(r"every zone refused a v6e-1 \(us-central1-a: User does not.*us-central1-b: User does", output)
    assert not (service.secrets or recorded(project))


def test_no_capacity_anywhere_fails_in_bounded_time(project, service):
    service.full, service.queued = {"us-central1-a"}, {"us-central1-b"}
    set_wait(project, 0.1)
    output = project.cli("run", write_step(project, WRITE, ONE_CHIP), status=1)
    assert re.search("no zone had a v6e-1 within wait_minutes=0.1 .*no more capacity.*us-central1-b", output)
    assert not service.secrets


def test_access_is_checked_without_asking_for_a_tpu(tmp_path):
    with TpuService(tmp_path, tmp_path) as service:
        regions, endpoints = (
            dict.fromkeys(["us-central1", "mars1"], Region()),
            dict.fromkeys(["tpu", "secrets"], service.url),
        )
        backend = TpuVms(Cluster(name="a", backend="tpu-vm", project="made-up", regions=regions, endpoints=endpoints))
        service.plant("theirs", {}, {}, "ACTIVE")
        assert "1 queued resource in us-central1-a, us-central1-b," in backend.check_access("us-central1")
        with pytest.raises(MarinError, match="no zone with TPUs in mars1"):
            backend.check_access("mars1")
        service.denied = "us-central1-a"
        assert "0 queued resources in us-central1-b," in backend.check_access("us-central1")
        assert not (service.created or service.secrets or service.violations)
        for service.denied in ("GET .*/queuedResources", "POST .*/secrets$", ":addVersion", "DELETE .*/secrets/"):
            with pytest.raises(MarinError, match=r"cannot .*Permission denied.*iam\.sh made-up"):
                backend.check_access("us-central1")


def test_the_check_starts_no_slice_unless_it_is_given_a_type(project, service):
    output = project.cli("cluster", "check", status=1)
    assert output.count("ok      ") == 3 and "such as --device v6e-1" in output
    assert not service.created


def test_a_lack_of_quota_fails_at_once(project, service):
    service.quota = 0
    output = project.cli("run", write_step(project, WRITE, ONE_CHIP), status=1)
    assert "lacks the quota for v6e-1" in output
    assert "Limit 0 in zone us-central1-a" in output
    assert not service.secrets


def test_steps_take_turns_when_the_quota_fits_only_one(project, service):
    service.quota = 1
    project.cli("run", *(write_step(project, WRITE, ONE_CHIP, name=name) for name in ("first", "second")))
    assert len(service.created) == 2


def test_a_region_that_lacks_the_device_is_refused_before_anything_is_created(
    project, service, bucket, small_tokenizer
):
    experiment = write_training(project, small_tokenizer, "far", 'ResourceConfig.with_tpu("v6e-4")')
    assert "no zone of us-central1 has v6e-4. It is in europe-west4" in project.cli("run", experiment, status=1)
    assert not service.created
    assert not storage.list_files(bucket)
    assert "is in us-central1 and this step may run in europe-west4" in project.cli(
        "plan", experiment, "--region", "europe-west4"
    )


def test_cancelling_while_provisioning_waits_until_the_slice_can_be_deleted(project, service):
    service.holds_provisioning = True
    run, log = start_run(project, write_step(project, WRITE, ONE_CHIP), "provisioning")
    run.send_signal(signal.SIGINT)
    wait_until(lambda: service.refused_deletes > 1)
    service.holds_provisioning = False
    assert run.wait(60) == 130, log.read_text()
    assert list(service.deleted_by.values()) == ["coordinator"]
    assert folder(project, "raw/work").last_attempt().status == "interrupted"
    assert not service.secrets


def test_the_watchdog_deletes_the_slice_of_a_killed_coordinator(project, service):
    run, _ = start_run(project, write_step(project, SLEEP, ONE_CHIP), "working")
    run.kill()
    wait_until(lambda: not service.resources, 60)
    assert list(service.deleted_by.values()) == ["worker"]


def test_cluster_sweep_deletes_a_slice_that_has_no_watchdog_yet_and_nothing_else(project, service, bucket):
    service.queued = {"us-central1-a"}
    run, _ = start_run(project, write_step(project, SLEEP, ONE_CHIP), "waiting for resources")
    expired = {"marin-lease": f"{bucket}/.locks/none.lock", "marin-holder": "gone"}
    service.plant("unlabelled", {}, expired)
    service.plant(
        "another-store", {"managed-by": "marin-assets"}, expired | {"marin-lease": "s3://store/theirs/.locks/a"}
    )
    assert "Nothing was left behind" in project.cli("cluster", "sweep")
    run.kill()
    assert "deleted marin-raw-work-" in project.cli("cluster", "sweep")
    service.plant("of-an-earlier-release", {"managed-by": "marin-assets"}, expired)
    assert "deleted of-an-earlier-release" in project.cli("cluster", "sweep")
    wait_until(lambda: len(service.resources) == 2)
    assert [name.rpartition("/")[2] for name in service.resources] == ["unlabelled", "another-store"]
    assert not service.secrets
    service.resources.clear()


def test_cluster_sweep_finds_an_active_slice_by_its_record(project, service, bucket, monkeypatch):
    """No VM boots, so there is no watchdog. One zone is closed to the project, and one region's bucket to the user."""
    monkeypatch.setenv("MARIN_LEASE_SECONDS", "6")
    service.boots, service.denied = False, "europe-west4-a"
    config = project.root / ".marin.yaml"
    config.write_text(config.read_text().replace(f"{bucket}/europe", "s3://not_a_bucket/europe"))
    run, _ = start_run(project, write_step(project, SLEEP, ONE_CHIP), ": active")
    run.kill()
    service.plant("marin-raw-theirs-0123abcd-1", {}, {}, "ACTIVE")
    output = project.cli("cluster", "sweep")
    assert "deleted marin-raw-work-" in output
    assert "the TPUs of the store s3://not_a_bucket/europe were not looked for" in output
    wait_until(lambda: len(service.resources) == 1)
    assert service.resources.popitem()[0].endswith("theirs-0123abcd-1")
    assert not service.secrets

    # A young record may be of a slice that is being created.
    (path,) = recorded(project)
    backend = open_settings()[1].backend
    assert (backend.owned([bucket]), recorded(project)) == ([], [path])
    storage.write_json(path, storage.read_json(path) | {"written": time.time() - 2 * 86400})
    assert (backend.owned([bucket]), recorded(project)) == ([], [])


def test_the_run_launcher_with_the_shipped_settings(project, service, monkeypatch):
    """No VM boots for the last run, and the sweeper is off, so only the launcher can free its slice."""
    settings = yaml.safe_load((CHECKOUT / "deploy/tpu-vm/dagster.yaml").read_text())
    settings["run_monitoring"]["poll_interval_seconds"] = 2
    settings["run_retries"]["enabled"] = False
    project.write("home/dagster.yaml", yaml.safe_dump(settings))
    with servers.gcs_emulator(enforces_conditions=False) as gcs, monkeypatch.context() as patch:
        patch.delenv("MARIN_CLUSTER")
        variables = {
            "DAGSTER_HOME": str(project.root / "home"),
            "DAGSTER_LOG_BUCKET": "store",
            "GOOGLE_CLOUD_PROJECT": "made-up",
        }
        for name, value in (gcs | variables).items():
            patch.setenv(name, value)
        command = ["dagster", "dev", "-m", "marin_assets.definitions", "--port", "{port}"]
        dagster = Webserver(project, *command)
        config = project.root / ".marin.yaml"
        config.write_text(config.read_text() + f"    dagster: {dagster.url}\n")
        patch.setenv("MARIN_CLUSTER", "tpus")

        def submit(name, body):
            experiment = write_step(project, body, ONE_CHIP, name=name)
            return project.cli("submit", experiment, "-e", "COLOUR", "green").split()[0]

        def status(run):
            return project.cli_json("job", "describe", run[:8])["status"]

        run = submit("quick", 'print("it is", os.environ["COLOUR"]); ' + WRITE)
        assert "it is green" in project.cli("job", "logs", "-f", run)
        assert project.cli_json("job", "describe", run)["artifacts"] == ["raw/quick"]
        wait_until(lambda: "it is green" in json.dumps(compute_logs(gcs, run)))

        run = submit("stopped", SLEEP)
        wait_until(lambda: "working" in project.cli("job", "logs", run))
        project.cli("job", "stop", run)
        wait_until(lambda: status(run) == "canceled")
        assert not service.resources
        assert not service.secrets

        service.boots = False
        run = submit("killed", SLEEP)
        wait_until(lambda: service.states() == ["ACTIVE"])
        coordinator = project.cli_json("job", "describe", run)["tags"]["marin/coordinator"]
        psutil.Process(int(coordinator.split("/")[1])).kill()
        wait_until(lambda: status(run) == "failure" and not service.resources)
        assert "process has died" in project.cli("job", "describe", run)
        assert [each["status"] for each in project.cli_json("job", "list")] == ["failure", "canceled", "success"]
        project.end_processes()


def compute_logs(gcs, run):
    import gcsfs

    files = gcsfs.GCSFileSystem(token="anon", endpoint_url=gcs["STORAGE_EMULATOR_HOST"], skip_instance_cache=True)
    return [files.cat_file(path).decode() for path in files.find("store") if run in path]
