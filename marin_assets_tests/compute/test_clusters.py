"""`.marin.yaml`, choosing a cluster, and what is refused before anything is created."""

import os
from unittest import mock

import pytest

from marin_assets import MarinError, ResourceConfig, tokenized
from marin_assets.artifacts.graph.resources import machine_cores
from marin_assets.compute.config_file import find_config
from marin_assets.compute.placement import Compute
from marin_assets.compute.variables import forwarded_variables, set_command_line_variables
from marin_assets.orchestration.settings import open_settings
from marin_assets_tests.artifacts.test_handle import checkpoint
from marin_assets_tests.support.project import VERSION
from marin_assets_tests.support.steps import write

CONFIG = """
env:
  NUMBER: 007
  FLAG: no
  FROM_SHELL:
clusters:
  gke:
    backend: kubernetes
    image: ours:{platform}
    env: {FLAG: yes}
    regions:
      us-central1: {prefix: gs://central/marin/, devices: [h100, v5litepod]}
      us-east5: {prefix: gs://east/marin, devices: [v6e-4]}
  eks: {backend: kubernetes, image: ours, cloud: other, prefix: s3://west}
  tpus: {backend: tpu-vm, project: made-up, regions: [us-central2]}
"""
OVERRIDES = "clusters: {a: {backend: kubernetes, image: b, overrides: %s}}"


@pytest.fixture(autouse=True)
def config(project):
    with mock.patch.dict(os.environ):
        yield project.write(".marin.yaml", CONFIG)


def settings(**variables):
    with mock.patch.dict(os.environ, {f"MARIN_{name.upper()}": value for name, value in variables.items()}):
        return open_settings()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_file_reads_the_same_however_it_was_saved_and_from_a_folder_below(project, config, monkeypatch, encoding):
    clean = find_config()
    assert clean.env == {"NUMBER": "007", "FLAG": "no", "FROM_SHELL": None}
    config.write_bytes(CONFIG.replace("\n", "\r\n").encode(encoding))
    monkeypatch.chdir(project.write("deep/er/file", "").parent)
    assert find_config() == clean


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("env:\n  A_KEY: 'hunter2-secret", "line 2, column 25: it is not valid YAML"),
        ("env:\n\tA: b", "line 2, column 1: a tab"),
        ("env:\n  A_KEY=hunter2-secret: x", "`A_KEY` is not the name of a variable"),
        ("env: A_KEY=hunter2-secret", "env: it must be a section"),
        ("env: {A: [hunter2-secret]}", "the value of A must be text"),
        ("env: {A: b}\nenv: {C: d}", "line 2: this key is repeated"),
        ("cluster: {}", "Did you mean `clusters`?"),
        ("clusters: {a: {image: b}}", "cluster a: it needs `backend`"),
        ("clusters: {a: {backend: pbs}}", "backend must be one of"),
        ("clusters: {a: {backend: kubernetes}}", "needs `image`"),
        ("clusters: {a: {backend: tpu-vm, image: b}}", "`image` is not a key here"),
        ("clusters: {a: {backend: local, regions: {b: {devices: [H1000]}}}}", "region b: each of devices must be"),
        ("clusters: {a: {backend: local, coordinator: {memory: 4}}}", "coordinator: memory must be a size"),
        (OVERRIDES % "{H1000x8: {}}", "each of overrides must be cpu, gpu, tpu, or a device"),
        (OVERRIDES % "{gpu: {env: hunter2-secret}}", "overrides.gpu must be a section with any of labels"),
        (OVERRIDES % "{v6e: {container: [hunter2-secret]}}", "overrides.v6e.container must be a section"),
        (OVERRIDES % "{h100x8: {labels: {spot: true}}}", "the values of overrides.h100x8.labels must be text"),
        ("a: &a [*a]", "aliases expand"),
        pytest.param("[" * 5000, "not valid YAML", id="deep"),
        pytest.param("#" * 300_000, "larger than 256 KiB", id="large"),
    ],
)
def test_a_mistake_in_the_file_is_named_without_quoting_a_secret(config, text, message):
    config.write_text(text)
    with pytest.raises(MarinError) as caught:
        find_config()
    assert str(caught.value).startswith(str(config))
    assert message in str(caught.value)
    assert "hunter2" not in str(caught.value)


def test_the_cluster_and_region_pick_the_store(project):
    assert settings()[0].prefix == project.store.prefix
    assert settings(cluster="gke")[0].prefix == "gs://central/marin"
    assert settings(cluster="gke", region="us-east5")[0].prefix == "gs://east/marin"
    assert settings(compute="tpu-vm")[1].cluster.name == "tpus"
    store, compute = settings(cluster="eks", compute="local")
    assert (store.prefix, compute.is_remote(checkpoint())) == ("s3://west", False)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"cluster": "gkr"}, "Its clusters: gke, eks, tpus"),
        ({"cluster": "gke", "region": "mars"}, "Its regions: us-central1, us-east5"),
        ({"region": "us-east5"}, "needs a cluster"),
        ({"compute": "kubernetes"}, "fits gke, eks"),
        ({"compute": "tpu-vm", "cluster": "gke"}, "back end of the cluster gke is kubernetes"),
        ({"config": "absent.yaml"}, "no such file"),
    ],
)
def test_a_wrong_choice_is_explained(variables, message):
    with pytest.raises(MarinError, match=message):
        settings(**variables)


@pytest.mark.parametrize(
    ("cluster", "resources", "message"),
    [
        ("gke", ResourceConfig.with_tpu("v6e-4"), "no v6e-4 in us-central1. It is in us-east5"),
        ("gke", ResourceConfig.with_gpu(regions="us-east5"), "no GPU in us-east5. It is in us-central1"),
        ("gke", ResourceConfig.with_gpu("L4"), "Nor is it in another region"),
        ("gke", ResourceConfig.with_cpu(regions="mars"), "has only us-central1, us-east5"),
        ("gke", ResourceConfig.with_gpu("H100", 16), "no node has over 8"),
        ("eks", ResourceConfig.with_tpu("v6e-4"), "only on GKE"),
        ("eks", ResourceConfig.with_cpu(spot=True), "selectors.spot"),
        ("tpus", ResourceConfig.with_gpu(), "has only TPU VMs"),
        ("tpus", ResourceConfig.with_tpu("v4-8", disk="1t"), "a TPU VM has 100g"),
    ],
)
def test_an_impossible_request_is_refused(cluster, resources, message):
    with pytest.raises(MarinError, match=message):
        settings(cluster=cluster)[1].check(checkpoint(resources=resources), "gs://a")


def test_a_cluster_needs_a_bucket_and_a_step_of_one_process_needs_one_host():
    compute = settings(cluster="gke")[1]
    with pytest.raises(MarinError, match="cannot reach the store /here"):
        compute.check(checkpoint(), "/here")
    with pytest.raises(MarinError, match="runs in one process"):
        compute.check(write(name="a", version=VERSION, resources=ResourceConfig.with_tpu("v5litepod-16")), "gs://a")


@pytest.mark.parametrize(("location", "is_far"), [("us-central1", True), ("us", False), ("eu", True), (None, True)])
def test_compute_away_from_the_bucket_gets_a_warning(monkeypatch, location, is_far):
    monkeypatch.setattr("marin_assets.storage.buckets.bucket_location", lambda prefix: location)
    monkeypatch.setattr("marin_assets.storage.buckets.soft_delete_warning", lambda prefix: None)
    store, compute = settings(cluster="gke")
    warnings = compute.warnings(checkpoint(resources=ResourceConfig.with_cpu(regions="us-east5")), store.prefix)
    assert ["may run in us-east5" in warning for warning in warnings] == [True] * is_far


def test_only_the_named_variables_are_forwarded():
    os.environ.update(HF_TOKEN="hub", FROM_SHELL="shell", NUMBER="shell", UNRELATED="shell", MARIN_CLUSTER="gke")
    compute = open_settings()[1]
    expected = {"HF_TOKEN": "hub", "FROM_SHELL": "shell", "NUMBER": "007", "FLAG": "yes"}
    assert forwarded_variables(compute.env) == expected
    assert (os.environ["NUMBER"], os.environ["FLAG"]) == ("shell", "yes")
    set_command_line_variables({"NUMBER": "given"})
    assert forwarded_variables(compute.env) == expected | {"NUMBER": "given"}


def test_the_commands_list_clusters_and_explain_what_is_missing(project):
    assert [each["name"] for each in project.cli_json("cluster", "list")] == ["gke", "eks", "tpus"]
    assert "gs://east/marin" in project.cli("cluster", "list")
    assert "hunter2" not in project.cli("run", "quickstart", "-e", "A_KEY=hunter2", "x", status=1)
    assert "-e needs a cluster" in project.cli("submit", "quickstart", "-e", "A", "b", status=1)


@pytest.mark.parametrize(
    ("name", "resources"),
    [
        ("cpu", ResourceConfig.with_cpu()),
        ("h100x8", ResourceConfig.with_gpu("H100", 8)),
        ("gb200x1", ResourceConfig.with_gpu("GB200")),
        ("v5litepod-16", ResourceConfig.with_tpu("v5litepod-16")),
    ],
)
def test_a_device_has_a_name_of_one_word(name, resources):
    assert ResourceConfig.with_device(name) == resources


@pytest.mark.parametrize("name", ["h100", "h100x0", "v6e-3", "v4-7", "v9-8"])
def test_a_device_that_does_not_exist_is_refused(name):
    with pytest.raises(MarinError):
        ResourceConfig.with_device(name)


def test_only_as_many_shards_start_here_as_fit():
    resources = ResourceConfig.with_cpu(replicas=10_000, cpu=machine_cores() / 2)
    assert Compute().workers(tokenized("a", "a.txt", "./tokenizer", "dev", resources=resources)) == 2
