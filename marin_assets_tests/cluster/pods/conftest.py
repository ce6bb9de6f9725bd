"""A node with deploy/kubernetes applied to it. These tests run in the sandbox that `make test-cluster` makes."""

import functools
import os
import shutil

import pytest
import yaml

from marin_assets_tests.cluster.rig import sandbox, servers
from marin_assets_tests.cluster.rig.kubernetes import GATEWAY, Node
from marin_assets_tests.cluster.rig.names import name_server
from marin_assets_tests.cluster.rig.programs import why_no_pods
from marin_assets_tests.support.project import CHECKOUT, wait_until

DEPLOY = CHECKOUT / "deploy" / "kubernetes"
WORKERS = "app.kubernetes.io/managed-by=marin-assets"


@pytest.fixture(scope="session")
def node(tmp_path_factory):
    if not os.environ.get(sandbox.INSIDE):
        pytest.skip(why_no_pods() or "run it with `make test-cluster`")
    with Node(tmp_path_factory.mktemp("node")) as node:
        node.start().kubectl("apply", "-f", DEPLOY / "namespace.yaml", "-f", DEPLOY / "rbac.yaml")
        yield node


@pytest.fixture(scope="session")
def minio(node, tmp_path_factory):
    with servers.minio(tmp_path_factory.mktemp("minio"), GATEWAY) as variables:
        yield variables


def described_cluster(minio, prefix):
    """The deployment's own, with MinIO for a store."""
    cluster = yaml.safe_load((DEPLOY / "config" / "marin.yaml").read_text())["clusters"]["main"]
    cluster |= {"env": dict.fromkeys(minio), "coordinator": {"cpu": 0.2, "memory": "2g"}}
    cluster["regions"]["us-central1"]["prefix"] = prefix
    return cluster


@pytest.fixture
def cluster(project, node, minio, bucket, monkeypatch):
    """Commands use the node, with no more rights than deploy/ gives a coordinator. Nothing of theirs may be left."""
    project.write(".marin.yaml", yaml.safe_dump({"clusters": {"main": described_cluster(minio, bucket)}}))
    token = node.kubectl("create", "token", "marin-coordinator").strip()
    monkeypatch.setenv("KUBECONFIG", str(node.write_kubeconfig("coordinator", token)))
    monkeypatch.setenv("MARIN_CLUSTER", "main")
    monkeypatch.setenv("MARIN_LEASE_SECONDS", "20")
    yield node
    wait_until(lambda: not node.items("jobs,pods,secrets", WORKERS), 60, pause=1)


def ready_address(node, name):
    for pod in node.items("pods", f"app.kubernetes.io/name=marin-{name}"):
        for container in pod["status"].get("containerStatuses", ()):
            assert not container["restartCount"], node.kubectl("logs", "--previous", pod["metadata"]["name"])
            if container["ready"] and "deletionTimestamp" not in pod["metadata"]:
                return pod["status"]["podIP"]
    return None


@pytest.fixture(scope="module")
def dagster(node, minio, tmp_path_factory):
    """Dagster from deploy/, on port 3000. Postgres runs beside the node, as its image cannot be pulled."""
    folder = tmp_path_factory.mktemp("deploy")
    shutil.copytree(DEPLOY, folder / "manifests")
    config = {"clusters": {"main": described_cluster(minio, "s3://store/deployment")}}
    (folder / "manifests/config/marin.yaml").write_text(yaml.safe_dump(config))
    with (folder / "manifests/kustomization.yaml").open("a") as file:
        # They start one by one, as only then is the code location's address known.
        yaml.safe_dump({"replicas": [{"name": f"marin-{name}", "count": 0} for name in ("daemon", "webserver")]}, file)
    node.kubectl("create", "secret", "generic", "marin-postgres", "--from-literal=postgresql-password=made-up-password")
    node.kubectl("create", "secret", "generic", "marin-env", *(f"--from-literal={k}={v}" for k, v in minio.items()))
    addresses = {"marin-postgres": GATEWAY}
    with servers.postgres(folder, GATEWAY, "made-up-password"), name_server(GATEWAY, addresses.get):
        node.kubectl("apply", "-k", folder / "manifests")
        for name in ("code", "webserver", "daemon"):
            node.kubectl("scale", f"deployment/marin-{name}", "--replicas=1")
            addresses[f"marin-{name}"] = wait_until(functools.partial(ready_address, node, name), 200, pause=1)
        forward = ["--kubeconfig", node.kubeconfig, "-n", "marin", "port-forward", "deployment/marin-webserver", "3000"]
        with servers.running([servers.program("kubectl"), *forward], folder / "forward.log"):
            wait_until(lambda: servers.answers("http://127.0.0.1:3000/server_info"), pause=0.5)
            yield addresses
        node.kubectl("delete", "deployments,statefulsets", "--all")
