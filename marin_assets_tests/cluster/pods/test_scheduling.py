"""Where the real scheduler puts accelerator Jobs. Their nodes are labelled objects without kubelets, so no pod runs."""

import collections

import pytest
import yaml
from kubernetes import client, config

from marin_assets import ResourceConfig
from marin_assets_tests.cluster.pods.conftest import WORKERS
from marin_assets_tests.cluster.pods.test_manifests import jobs_for
from marin_assets_tests.support.project import wait_until

pytestmark = pytest.mark.pods

NO_KUBELET = "test/no-kubelet"
TRIES = 20


class Scheduler:
    def __init__(self, node):
        self._node, self._connection = node, config.new_client_from_config(str(node.kubeconfig))

    def add_nodes(self, nodes, chips, taints=()):
        """`nodes` has each one's labels, by name. The taint of their chips keeps other tests' pods away, as on GKE."""
        room = {"cpu": "64", "memory": "256Gi", "pods": "10", **chips}
        taints = [{"effect": "NoSchedule", **taint} for taint in (*({"key": key} for key in chips), *taints)]
        api = client.CoreV1Api(self._connection)
        for name, labels in nodes.items():
            status = {"capacity": room, "allocatable": room}
            metadata = {"name": name, "labels": {NO_KUBELET: "", **labels}}
            api.create_node({"metadata": metadata, "spec": {"taints": taints}, "status": status})

    def create(self, jobs):
        silent = [
            {"key": f"node.kubernetes.io/{state}", "operator": "Exists"} for state in ("not-ready", "unreachable")
        ]
        for job in jobs:
            job["spec"]["template"]["spec"]["tolerations"] += silent
            client.BatchV1Api(self._connection).create_namespaced_job("marin", job, field_validation="Strict")

    def pods(self, count):
        """Waits until each has a node, or has been found to fit none."""

        def decided():
            pods = self._node.items("pods", WORKERS)
            return len(pods) == count and all(pod["status"].get("conditions") for pod in pods) and pods

        return wait_until(decided, pause=0.2)

    def clear(self):
        client.BatchV1Api(self._connection).delete_collection_namespaced_job(
            "marin", label_selector=WORKERS, propagation_policy="Background"
        )
        core = client.CoreV1Api(self._connection)
        core.delete_collection_node(label_selector=NO_KUBELET)

        def delete_pods():
            core.delete_collection_namespaced_pod("marin", label_selector=WORKERS, grace_period_seconds=0)
            return not self._node.items("pods", WORKERS)

        wait_until(delete_pods, pause=0.2)
        self._connection.close()


@pytest.fixture
def scheduler(node):
    scheduler = Scheduler(node)
    yield scheduler
    scheduler.clear()


def test_two_jobs_that_compete_for_two_slices_never_block_each_other(scheduler):
    """The tries run side by side, each in a region of its own."""
    kind = {"cloud.google.com/gke-tpu-accelerator": "tpu-v4-podslice", "cloud.google.com/gke-tpu-topology": "2x2x2"}
    regions = [f"us-try{number}" for number in range(TRIES)]
    pools = {f"{region}-{pool}": region for region in regions for pool in "ab"}
    nodes = {
        f"{pool}-{host}": kind | {"topology.kubernetes.io/region": region, "cloud.google.com/gke-nodepool": pool}
        for pool, region in pools.items()
        for host in range(2)
    }
    scheduler.add_nodes(nodes, {"google.com/tpu": "4"})
    scheduler.create(
        job for region in pools.values() for job in jobs_for(ResourceConfig.with_tpu("v4-16", regions=region))
    )
    placed = collections.defaultdict(list)
    for pod in scheduler.pods(len(nodes)):
        placed[pod["metadata"]["labels"]["job-name"]].append(pod["spec"].get("nodeName", "").rpartition("-")[0])
    assert [job for job, its_pools in placed.items() if "" in its_pools] == []
    assert sorted(placed.values()) == sorted([pool, pool] for pool in pools)


def test_a_gb200_job_gets_an_arm_node_and_other_gpu_jobs_do_not(scheduler):
    labels = {"cloud.google.com/gke-accelerator": "nvidia-gb200", "kubernetes.io/arch": "arm64"}
    scheduler.add_nodes({"grace": labels}, {"nvidia.com/gpu": "4"}, [{"key": "kubernetes.io/arch", "value": "arm64"}])
    (named,), (unnamed,) = (jobs_for(ResourceConfig.with_gpu(variant)) for variant in ("GB200", "auto"))
    scheduler.create([named, unnamed])
    placed = {pod["metadata"]["labels"]["job-name"]: pod["spec"].get("nodeName") for pod in scheduler.pods(2)}
    assert placed == {named["metadata"]["name"]: "grace", unnamed["metadata"]["name"]: None}


OVERRIDES = """
gpu:
  labels: {kueue.x-k8s.io/queue-name: gpus, marin/job: not-theirs-to-set}
H100x8:
  labels: {kueue.x-k8s.io/queue-name: whole-nodes}
  annotations: {networking.gke.io/default-interface: eth0}
  pod: {initContainers: [{name: daemon, image: daemon, restartPolicy: Always}]}
  container: {resources: {limits: {vpc.amazonaws.com/efa: 32}}}
"""


def test_a_devices_overrides_reach_its_pods_and_no_others(node, scheduler):
    wanted = [
        ResourceConfig.with_gpu("H100", 8, replicas=2),
        ResourceConfig.with_gpu("H100"),
        ResourceConfig.with_tpu("v6e-1"),
    ]
    jobs = [job for each in wanted for job in jobs_for(each, overrides=yaml.safe_load(OVERRIDES))]
    scheduler.create(jobs)
    found = collections.Counter(
        (
            pod["metadata"]["labels"].get("kueue.x-k8s.io/queue-name"),
            pod["metadata"]["annotations"].get("networking.gke.io/default-interface"),
            len(pod["spec"].get("initContainers", ())),
            pod["spec"]["containers"][0]["resources"]["requests"].get("vpc.amazonaws.com/efa"),
            pod["spec"]["containers"][0]["resources"]["limits"].get("nvidia.com/gpu"),
        )
        for pod in scheduler.pods(4)
    )
    assert found == {
        ("whole-nodes", "eth0", 1, "32", "8"): 2,
        ("gpus", None, 0, None, "1"): 1,
        (None, None, 0, None, None): 1,
    }
    (queued,) = node.items("jobs", "kueue.x-k8s.io/queue-name=whole-nodes")
    assert queued["metadata"]["labels"]["marin/job"] == queued["metadata"]["name"]
