"""`run --cluster`: the coordinator is here, and its workers are pods."""

import json
import os
import re
import signal

import pytest

from marin_assets import storage
from marin_assets_tests.cluster import experiments
from marin_assets_tests.cluster.experiments import folder, write_step
from marin_assets_tests.cluster.pods.conftest import WORKERS
from marin_assets_tests.cluster.rig.kubernetes import GATEWAY
from marin_assets_tests.curation.corpora import random_texts
from marin_assets_tests.support.datasets import commit_tiny_stories, commit_tokenizer
from marin_assets_tests.support.hub import LoopbackHub
from marin_assets_tests.support.project import wait_until
from marin_assets_tests.support.text import jsonl

pytestmark = pytest.mark.pods

SMALL = 'ResourceConfig.with_cpu(cpu=0.1, ram="500m")'
SLEEP = 'print("working", flush=True); time.sleep(600)'


def start_working(project):
    log = project.root / "run.log"
    run = project.start_logged(log, "marin-assets", "run", write_step(project, SLEEP, SMALL))
    wait_until(lambda: "working" in log.read_text() or run.poll() is not None)
    assert run.poll() is None, log.read_text()
    return run, log


def edit_config(project, old, new):
    path = project.root / ".marin.yaml"
    path.write_text(path.read_text().replace(old, new))


def test_code_data_dependencies_and_variables_arrive_and_secrets_stay_in_secrets(project, cluster, bucket, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "made-up-hub-token")
    monkeypatch.setenv("UNRELATED", "stays here")
    project.write("requirements.txt", f"./wheels/{experiments.write_wheel(project).name}")
    project.write("mine/words.py", "WORD = 'from a module'")
    project.write("../outside/data.txt", "adopted data")
    body = (
        "import greeting; from mine import words; print(os.environ['HF_TOKEN'], flush=True); time.sleep(3); "
        "found = [greeting.TEXT, words.WORD, Path(argument, 'data.txt').read_text(), os.getuid()]; "
        "Path(output, 'found.json').write_text(json.dumps([found, {k: v[::-1] for k, v in os.environ.items()}]))"
    )
    adopted = "__import__('marin_assets').adopt('raw/mine', '../outside', '2026.06.28')"
    run = project.start("marin-assets", "run", write_step(project, body, SMALL, argument=adopted), "-e", "A", "$(B) $c")
    wait_until(lambda: cluster.items("pods", WORKERS) or run.poll() is not None, pause=0.3)
    seen = json.dumps(cluster.items("jobs,pods", WORKERS)).encode() + experiments.everything_in(bucket)
    output = run.communicate(timeout=120)[0]
    assert run.returncode == 0, output
    found, variables = storage.read_json(folder(project, "raw/work").path + "/found.json")
    assert found == ["hello from a dependency", "from a module", "adopted data", 1000]
    assert [variables[name][::-1] for name in ("HF_TOKEN", "A")] == ["made-up-hub-token", "$(B) $c"]
    assert "UNRELATED" not in variables
    seen += output.encode() + experiments.everything_in(bucket)
    assert b'"kind": "Pod"' in seen
    assert not [text for text in (b"made-up-hub-token", b"made-up-minio-secret", b"$(B) $c") if text in seen]


@pytest.mark.parametrize(
    ("body", "message"),
    [("os._exit(0)", "exited with status 0 and left no result"), ("data = b'x' * (1 << 30)", "memory")],
)
def test_a_worker_that_leaves_no_result_fails_and_is_not_restarted(project, cluster, body, message):
    assert message in project.cli("run", write_step(project, body, SMALL), status=1)
    assert [attempt.status for attempt in folder(project, "raw/work").attempts()] == ["failed"]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("container: {command: null, args: [python, -c, pass]}", "exited with status 0 and left no result"),
        ("container: {image: absent, imagePullPolicy: Never}", "cannot start"),
        ("container: {imagePolicy: Never}", 'unknown field "spec.template.spec.containers[0].imagePolicy"'),
        ("selectors: {cpu: {no: such}}\n    wait_minutes: 0.35", "didn't match Pod's node affinity/selector"),
    ],
)
def test_a_pod_that_never_runs_the_worker_fails_in_bounded_time(project, cluster, setting, message):
    edit_config(project, "    cloud:", f"    {setting}\n    cloud:")
    assert message in project.cli("run", write_step(project, SLEEP, SMALL), status=1)
    assert folder(project, "raw/work").record() is None


def test_a_deleted_pod_is_retried_until_max_restarts(project, cluster):
    edit_config(project, "    cloud:", "    max_restarts: 1\n    cloud:")
    run, log = start_working(project)
    cluster.kubectl("delete", "pods", "-l", WORKERS, "--wait=false")
    wait_until(lambda: log.read_text().count("working") == 2)
    cluster.kubectl("delete", "pods", "-l", WORKERS, "--force", "--grace-period=0")
    assert run.wait(60) == 1
    assert "max_restarts=1 is used up" in log.read_text()


def test_a_deleted_job_is_not_restarted(project, cluster):
    run, log = start_working(project)
    cluster.kubectl("delete", "jobs", "-l", WORKERS)
    assert run.wait(60) == 1
    assert "its Job marin-raw-work-" in log.read_text()
    assert len(folder(project, "raw/work").attempts()) == 1


def test_an_interrupt_stops_the_pod(project, cluster):
    run, _ = start_working(project)
    run.send_signal(signal.SIGINT)
    assert run.wait(60) == 130
    assert folder(project, "raw/work").last_attempt().status == "interrupted"


def test_a_coordinator_that_slept_through_its_lease_starts_again(project, cluster):
    run, log = start_working(project)
    run.send_signal(signal.SIGSTOP)
    wait_until(lambda: cluster.items("pods", WORKERS)[0]["status"]["phase"] == "Failed", 60, pause=1)
    run.send_signal(signal.SIGCONT)
    wait_until(lambda: log.read_text().count("working") == 2 or run.poll() is not None)
    assert "asleep or cut off" in log.read_text()
    run.send_signal(signal.SIGINT)
    assert run.wait(60) == 130


def test_a_script_with_a_src_layout_and_paths_in_its_globals(project, cluster):
    project.write("pyproject.toml", "")
    project.write("words.txt", "from the root")
    project.write("src/pkg/__init__.py", "")
    project.write("src/pkg/deep/__init__.py", "")
    project.write("src/pkg/names.py", "NAME = 'words.txt'")
    code = """
        from pathlib import Path
        from marin_assets import step
        from ..names import NAME

        ROOT = Path(__file__).parents[3]
        HERE = Path(__file__).parent / "a.txt"

        @step
        def read(output):
            Path(output, HERE.name).write_text((ROOT / NAME).read_text())
    """
    project.write("src/pkg/deep/steps.py", code)
    script = f"""
        import sys; sys.path.insert(0, "src")
        from marin_assets import ResourceConfig, StepRunner
        from pkg.deep.steps import read

        StepRunner().run([read(name="raw/work", version="2026.06.28", resources={SMALL})])
    """
    project.command("python", project.write("launch.py", script))
    assert storage.read_bytes(folder(project, "raw/work").path + "/a.txt") == b"from the root"


def test_the_pod_of_a_killed_coordinator_ends_by_itself(project, cluster):
    run, _ = start_working(project)
    run.kill()
    wait_until(lambda: cluster.items("pods", WORKERS)[0]["status"]["phase"] == "Failed", 60, pause=1)
    assert "deleted marin-raw-work-" in project.cli("cluster", "sweep")


def test_deduplication_over_two_pods_has_the_digest_of_a_local_run(project, cluster):
    texts = random_texts(30)
    for number in range(2):
        # Blank lines make each file a task of its own.
        project.write(f"in/{number}.jsonl", jsonl(texts[number * 10 :][:20]).encode() + b" " * (8 << 20))
    for name, resources in {"pods": 'ResourceConfig.with_cpu(cpu=0.3, ram="1g", replicas=2)', "here": None}.items():
        handle = f"deduplicate('{name}', './in', '2026.06.28', resources={resources})"
        project.write(f"{name}.py", f"from marin_assets import *\nbuild = lambda: {handle}")
    output = project.cli("run", "pods.py")
    assert all(text in output for text in ("worker 2 of 2 has processed 20 documents", "kept 30 of 40 documents"))
    project.command("marin-assets", "run", "here.py", env={**os.environ, "MARIN_COMPUTE": "local"})
    assert folder(project, "pods").record().digest == folder(project, "here").record().digest


def test_a_new_project_runs_on_the_cluster(project, cluster, small_tokenizer):
    project.cli("new", ".")
    with LoopbackHub(GATEWAY) as hub:
        commit_tiny_stories(hub, count=300)
        commit_tokenizer(hub, small_tokenizer)
        project.cli("run", "launch.py", "--cluster", "main", "-e", "HF_ENDPOINT", hub.url)
    record = project.store.folder("checkpoints/tiny-stories-cpu-1-steps", "dev").record()
    assert "tiny-stories-cpu-1-steps" in record.provenance["hardware"]["host"]


def test_the_check_runs_a_pod_and_names_an_image_that_is_not_there(project, cluster, bucket):
    assert project.cli("cluster", "check").count("ok      ") == 5
    config = project.root / ".marin.yaml"
    config.write_text(re.sub("image: .*", "image: Not-An-Image", config.read_text()))
    output = project.cli("cluster", "check", status=1)
    assert "FAILED  job" in output and "Not-An-Image" in output
    assert not storage.list_files(f"{bucket}/users")
