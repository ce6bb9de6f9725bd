"""What the API server says to deploy/, and to the Job for each kind of device."""

import subprocess
import types

import pytest
import yaml

from marin_assets import MarinError, ResourceConfig
from marin_assets.accelerators import GPUS
from marin_assets.compute.backend import Launch, unique_name
from marin_assets.compute.clusters import Cluster
from marin_assets.compute.kubernetes import manifests
from marin_assets.compute.kubernetes.api import Namespace
from marin_assets.compute.kubernetes.backend import Kubernetes
from marin_assets.compute.kubernetes.manifests import _GKE_GPUS
from marin_assets.compute.placement import count_workers
from marin_assets_tests.artifacts.test_handle import checkpoint
from marin_assets_tests.cluster.pods.conftest import DEPLOY, WORKERS
from marin_assets_tests.cluster.rig.programs import program
from marin_assets_tests.support.project import wait_until

pytestmark = pytest.mark.pods

RECIPE_DEVICES = "cpu h100x1 h100x8 gb200x1 gb200x4 v5litepod-16 v6e-4 v4-128 v5litepod-256 v5p-8 a100x1"
DRY_RUN = ("--dry-run=server", "--validate=strict", "--warnings-as-errors")


def jobs_for(resources, cloud="gke", **settings):
    handle = checkpoint(resources=resources)
    lease = types.SimpleNamespace(path="s3://store/.locks/a", holder="holder")
    request = types.SimpleNamespace(handle=handle, count=count_workers(handle), lease=lease, dagster_run=None)
    name = unique_name("checkpoints/A_very.long/name-that-goes-on-and-on-and-on-and-on-and-on")
    launch = Launch(request=request, name=name, regions=resources.regions, arguments=["-c", "pass"], secrets={})
    cluster = Cluster(name="a", backend="kubernetes", image="marin-assets:{platform}", cloud=cloud, **settings)
    return manifests.jobs(cluster, launch)


def test_every_manifest_is_accepted(node):
    files = [path for path in DEPLOY.glob("*.yaml") if path.name != "kustomization.yaml"]
    assert {path.name for path in files} == set(
        yaml.safe_load((DEPLOY / "kustomization.yaml").read_text())["resources"]
    )
    assert "deployment.apps/marin-webserver" in node.kubectl("apply", "-k", DEPLOY, *DRY_RUN)
    objects = list(yaml.safe_load_all(node.kubectl("kustomize", DEPLOY)))
    assert {each["spec"]["type"] for each in objects if each["kind"] == "Service"} == {"ClusterIP"}
    assert {"Ingress", "ClusterRole", "ClusterRoleBinding"}.isdisjoint(each["kind"] for each in objects)
    subprocess.run([program("shellcheck"), DEPLOY.parent / "tpu-vm" / "iam.sh"], check=True)


@pytest.mark.parametrize("account", ["worker", "coordinator", "code", "daemon", "webserver"])
def test_no_account_may_read_secrets_or_leave_its_namespace(node, account):
    for action in ("get secrets", "list secrets", "create pods --subresource=exec", "list jobs -n default"):
        with pytest.raises(AssertionError):
            node.kubectl("auth", "can-i", *action.split(), f"--as=system:serviceaccount:marin:marin-{account}")
    assert (
        node.kubectl("auth", "can-i", "create", "jobs", "--as=system:serviceaccount:marin:marin-coordinator") == "yes\n"
    )


def test_the_check_of_access_names_the_rights_that_are_missing(node, monkeypatch):
    def check(token):
        monkeypatch.setenv("KUBECONFIG", str(node.write_kubeconfig("checked", token)))
        cluster = Cluster(name="a", backend="kubernetes", image="a", namespace="marin")
        return Kubernetes(cluster, None).check_access(None)

    assert "in the namespace marin at https://" in check(node.kubectl("create", "token", "marin-coordinator").strip())
    with pytest.raises(MarinError, match=r"may not create jobs, get jobs, list pods, create secrets in .*rbac\.yaml"):
        check(node.kubectl("create", "token", "marin-code").strip())
    with pytest.raises(MarinError, match=r"Unauthorized\. Log in again"):
        check("made-up-expired-token")


def test_an_object_that_already_exists_counts_as_created(node, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(node.kubeconfig))
    namespace, secret = Namespace(None, "marin"), manifests.secret("twice", {})
    assert namespace.create(secret)["metadata"]["name"] == "twice"
    assert namespace.create(secret) == {}
    namespace.delete("secret", "twice")


def test_the_job_for_every_device_is_accepted(node):
    names = [*RECIPE_DEVICES.split(), *(f"{variant}x2" for variant in GPUS)]
    everything = {"cpu": 1.5, "ram": "16g", "disk": "1t", "regions": ["us-east5", "us-west4"], "spot": True}
    wanted = [ResourceConfig.with_device(name, **options) for name in names for options in ({}, everything)]
    wanted += [ResourceConfig.with_tpu("v5litepod-256", slice_count=2), ResourceConfig.with_gpu(count=2, replicas=3)]
    on_gke = [each for each in wanted if each.variant in _GKE_GPUS or each.variant not in GPUS]
    jobs = [job for resources in on_gke for job in jobs_for(resources)]
    jobs += [job for r in wanted if r.platform != "tpu" for cloud in ("eks", "aks") for job in jobs_for(r, cloud)]
    answer = node.kubectl("create", "-f", "-", *DRY_RUN, stdin={"apiVersion": "v1", "kind": "List", "items": jobs})
    assert answer.count("created") == len(jobs)


def test_a_slices_pods_are_scheduled_only_on_a_node_that_has_its_tpus(node):
    def placed():
        return [pod["spec"].get("nodeName") for pod in node.items("pods", WORKERS)]

    (job,) = jobs_for(ResourceConfig.with_tpu("v5litepod-16", cpu=0.1, ram="100m"))
    node.kubectl("create", "-f", "-", stdin=job)
    wait_until(lambda: placed() == [None] * 4, pause=0.5)
    labels = {"gke-tpu-accelerator": "tpu-v5-lite-podslice", "gke-tpu-topology": "4x4", "gke-nodepool": "pool"}
    node.kubectl("label", "node", "node", *(f"cloud.google.com/{key}={value}" for key, value in labels.items()))
    chips = '{"status": {"capacity": {"google.com/tpu": "16"}, "allocatable": {"google.com/tpu": "16"}}}'
    node.kubectl("patch", "node", "node", "--subresource=status", "-p", chips)
    wait_until(lambda: placed() == ["node"] * 4, pause=0.5)
    node.kubectl("delete", "job", job["metadata"]["name"], "--cascade=foreground")
