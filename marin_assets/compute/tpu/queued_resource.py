"""The queued resource that a job asks for."""

import datetime
import json
import pathlib
import sys

from google.cloud import tpu_v2

from marin_assets.accelerators import parse_tpu
from marin_assets.artifacts.store.lease import lease_seconds
from marin_assets.compute.backend import OWNER, OWNER_LABEL, Launch
from marin_assets.compute.clusters import Cluster
from marin_assets.compute.requirements import installed_versions, own_requirements
from marin_assets.compute.tpu.service import Service
from marin_assets.errors import MarinError

RUN_LABEL, LEASE_KEY, HOLDER_KEY = "marin-run", "marin-lease", "marin-holder"

_RUNTIMES = {
    "v4": "tpu-ubuntu2204-base",
    "v5litepod": "v2-alpha-tpuv5-lite",
    "v5p": "v2-alpha-tpuv5",
    "v6e": "v2-alpha-tpuv6e",
}


def network_of(cluster: Cluster) -> tpu_v2.NetworkConfig:
    try:
        return tpu_v2.NetworkConfig({"enable_external_ips": True, **cluster.network})
    except (ValueError, TypeError):
        raise MarinError("`network` takes network, subnetwork and enable_external_ips (true or false)") from None


def queued_resource(
    cluster: Cluster, service: Service, launch: Launch, name: str, timeout: float
) -> tpu_v2.QueuedResource:
    """`name` is its full name. Unless it gets its chips within `timeout` seconds, the service cancels it."""
    request, resources = launch.request, launch.request.handle.resources
    tpu, (parent, _, own_id) = parse_tpu(resources.variant), name.rpartition("/queuedResources/")
    assert tpu is not None
    job = {
        "arguments": launch.arguments,
        "hosts": tpu.hosts,
        "python": f"{sys.version_info[0]}.{sys.version_info[1]}",
        "requirements": ["pip", *map(str, own_requirements(["tpu", "gcs", "s3", *request.handle.recipe.extras]))],
        "constraints": installed_versions(),
        "secret": f"{service.endpoints['secrets']}/v1/{service.secret_version(launch.name)}:access",
        "resource": f"{service.endpoints['tpu']}/v2/{name}",
        "linger": 2 * lease_seconds(),
    }
    node = tpu_v2.Node(
        accelerator_type=resources.variant,
        runtime_version=_RUNTIMES[tpu.family],
        network_config=network_of(cluster),
        service_account={"email": cluster.service_account, "scope": ["https://www.googleapis.com/auth/cloud-platform"]},
        labels={OWNER_LABEL: OWNER, RUN_LABEL: request.dagster_run or ""},
        metadata={
            "startup-script": pathlib.Path(__file__).with_name("startup.py").read_text(),
            "enable-guest-attributes": "TRUE",
            "marin-job": json.dumps(job),
            LEASE_KEY: request.lease.path,
            HOLDER_KEY: request.lease.holder,
        },
    )
    several = {"multislice_params": {"node_count": resources.slice_count, "node_id_prefix": own_id}}
    return tpu_v2.QueuedResource(
        tpu={
            "node_spec": [
                {"parent": parent, "node": node, **(several if resources.slice_count > 1 else {"node_id": own_id})}
            ]
        },
        queueing_policy={"valid_until_duration": datetime.timedelta(seconds=max(round(timeout), 1))},
        spot={} if resources.spot else None,
    )


def node_names(name: str, slice_count: int) -> list[str]:
    node = name.replace("/queuedResources/", "/nodes/")
    return [f"{node}-{index}" for index in range(slice_count)] if slice_count > 1 else [node]
