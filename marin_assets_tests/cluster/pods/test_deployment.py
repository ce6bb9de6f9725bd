"""Runs that the Dagster of deploy/ launches, with the permissions that it gives."""

import json
import re
import urllib.request

import pytest

from marin_assets import storage
from marin_assets.artifacts.store import Store
from marin_assets_tests.cluster import experiments
from marin_assets_tests.cluster.experiments import folder, losses, write_step, write_training
from marin_assets_tests.cluster.pods.conftest import WORKERS
from marin_assets_tests.cluster.pods.test_jobs import SLEEP, SMALL
from marin_assets_tests.cluster.rig.servers import answers
from marin_assets_tests.support.project import HANG_SECONDS, wait_until

pytestmark = [pytest.mark.pods, pytest.mark.usefixtures("dagster")]

TWO_PODS = 'ResourceConfig.with_cpu(replicas=2, cpu=0.1, ram="2g")'


def submit(project, *arguments):
    return project.cli("submit", *arguments).split()[0]


def test_a_run_over_two_pods_loses_one_and_ends_like_an_unbroken_run(project, cluster, small_tokenizer, monkeypatch):
    run = submit(project, write_training(project, small_tokenizer, "broken", TWO_PODS, TWO_PODS, steps=500))
    log = project.root / "logs.txt"
    following = project.start_logged(log, "marin-assets", "job", "logs", "-f", run)
    wait_until(
        lambda: following.poll() is not None or experiments.has_saved(project, "broken"), 2 * HANG_SECONDS, pause=0.3
    )
    assert following.poll() is None, log.read_text()
    (coordinator,) = cluster.items("pods", f"dagster/run-id={run}")
    assert coordinator["spec"]["serviceAccountName"] == "marin-coordinator"
    assert coordinator["spec"]["containers"][0]["resources"]["limits"] == {"memory": str(2 << 30)}
    (job,) = cluster.items("jobs", WORKERS)
    assert (job["spec"]["completionMode"], job["spec"]["completions"]) == ("Indexed", 2)
    cluster.kubectl("delete", "pods", "-l", f"{WORKERS},batch.kubernetes.io/job-completion-index=1", "--wait=false")
    assert following.wait(2 * HANG_SECONDS) == 0, log.read_text()
    assert len(re.findall(r"worker \d of 2 has written [1-9]", log.read_text())) == 2
    assert re.search(r"resuming: the pod .* \(restart 1 of", log.read_text())
    broken = folder(project, "checkpoints/broken")
    assert [attempt.status for attempt in broken.attempts()] == ["interrupted", "succeeded"]
    assert broken.record().provenance["dagster_run"] == run
    assert project.cli_json("job", "describe", run)["artifacts"] == ["tokenized/a", "checkpoints/broken"]

    on_pods = losses(project, "broken"), broken.record().digest, folder(project, "tokenized/a").record().digest
    monkeypatch.delenv("MARIN_CLUSTER")
    monkeypatch.setenv("MARIN_PREFIX", "here")
    project.cli("run", write_training(project, small_tokenizer, "unbroken", TWO_PODS, steps=500))
    digests = [folder(project, name).record().digest for name in ("checkpoints/unbroken", "tokenized/a")]
    assert on_pods == (losses(project, "unbroken"), *digests)
    assert len(on_pods[0]) == 500


def test_a_submitted_run_gets_its_dependencies_and_variables_and_can_be_stopped(project, cluster):
    project.write("requirements.txt", f"./wheels/{experiments.write_wheel(project).name}")
    body = "import greeting; print(greeting.TEXT, os.environ['MY_KEY'][::-1], os.environ['MY_KEY']); " + SLEEP
    run = submit(project, write_step(project, body, SMALL), "-e", "MY_KEY", "made-up-key")
    log = project.root.parent / "logs.txt"
    following = project.start_logged(log, "marin-assets", "job", "logs", "-f", run)
    wait_until(lambda: following.poll() is not None or "working" in log.read_text(), 200)
    assert "hello from a dependency yek-pu-edam [hidden]" in project.cli("job", "logs", run)
    assert "made-up-key" not in json.dumps(cluster.items("jobs,pods")) + project.cli("job", "describe", run, "--json")
    project.cli("job", "stop", run[:8])
    project.cli("job", "logs", "-f", run, status=1)
    assert project.cli_json("job", "list")[0]["status"] == "canceled"
    assert folder(project, "raw/work").last_attempt().status == "interrupted"


def test_an_experiment_that_comes_out_different_in_the_deployment_is_not_built(project, cluster, monkeypatch):
    monkeypatch.setenv("SIZE", "big")
    run = submit(project, write_step(project, SLEEP, SMALL, argument="os.environ.get('SIZE')"), "quickstart")
    assert "not the same here as where it was submitted" in project.cli("job", "logs", "-f", run, status=1)
    assert not folder(project, "raw/work").attempts()


def test_the_secret_of_a_run_that_never_starts_is_deleted(project, cluster, bucket):
    config = project.root / ".marin.yaml"
    config.write_text(config.read_text().replace("memory: 2g", "memory: 100t"))
    run = submit(project, write_step(project, SLEEP, SMALL))
    assert len(cluster.items("secrets", WORKERS)) == 1
    wait_until(lambda: cluster.items("pods", f"dagster/run-id={run}"), pause=1)
    assert project.cli_json("job", "describe", run)["status"] == "starting"
    project.cli("job", "stop", run)
    wait_until(lambda: not cluster.items("secrets", WORKERS) and not storage.list_files(bucket), pause=1)
    wait_until(lambda: not cluster.items("jobs,pods", f"dagster/run-id={run}"), 60, pause=1)


def test_the_materialize_button_and_a_ui_that_no_other_pod_can_reach(project, cluster, dagster):
    def ask(query):
        content = json.dumps({"query": query}).encode()
        request = urllib.request.Request("http://127.0.0.1:3000/graphql", content, {"Content-Type": "application/json"})
        with urllib.request.urlopen(request) as response:
            return next(iter(json.load(response)["data"].values()))

    path = next(
        node["assetKey"]["path"]
        for node in ask("{assetNodes {assetKey {path}}}")
        if node["assetKey"]["path"][0] == "raw"
    )
    selector = f"""repositoryLocationName: "marin_assets.definitions", repositoryName: "__repository__",
        jobName: "__ASSET_JOB", assetSelection: [{{path: {json.dumps(path)}}}]"""
    fields = "... on LaunchRunSuccess {run {id}}"
    answer = ask(f"mutation {{launchRun(executionParams: {{selector: {{{selector}}}}}) {{{fields}}}}}")
    project.cli("job", "logs", "-f", answer["run"]["id"])
    (built,) = Store("s3://store/deployment", "dagster").folders()
    assert built.record().provenance["hardware"]["host"].startswith("marin-")
    assert not answers(f"http://{dagster['marin-webserver']}:3000/server_info")
