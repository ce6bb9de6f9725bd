"""A job's Kubernetes objects, as plain data."""

import base64
import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

from marin_assets.accelerators import parse_tpu
from marin_assets.artifacts.graph.resources import ResourceConfig, size_bytes
from marin_assets.compute.backend import OWNER, OWNER_LABEL, Launch
from marin_assets.compute.clusters import Cluster
from marin_assets.compute.job_request import STOP_GRACE_SECONDS
from marin_assets.compute.overrides import overrides_for
from marin_assets.errors import MarinError

OWNER_LABELS = {f"app.kubernetes.io/{OWNER_LABEL}": OWNER, "app.kubernetes.io/component": "worker"}
JOB_LABEL, RUN_LABEL, LEASE_ANNOTATION, HOLDER_ANNOTATION = "marin/job", "marin/run", "marin/lease", "marin/holder"
FIRST_RANK_LABEL = "marin/first-rank"
_SLICE_LABEL = "marin/slice"
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_ARCHITECTURE = "kubernetes.io/arch"
_ARM_GPUS = ("GB200", "GH200")
"""They come with NVIDIA's Grace CPU. GKE taints Arm nodes."""

_DEFAULT_CPU, _DEFAULT_RAM = 1, "4g"
_KEEP_FINISHED_SECONDS = 600
_GKE_TPUS = {
    "v4": "tpu-v4-podslice",
    "v5litepod": "tpu-v5-lite-podslice",
    "v5p": "tpu-v5p-slice",
    "v6e": "tpu-v6e-slice",
}
# GKE has labels of its own. Elsewhere, NVIDIA's GPU feature discovery sets the product, which depends on the board.
_GKE_GPUS = {
    "A100": ["nvidia-tesla-a100"],
    "A100-80G": ["nvidia-a100-80gb"],
    "H100": ["nvidia-h100-80gb", "nvidia-h100-mega-80gb"],
    "H200": ["nvidia-h200-141gb"],
    "B200": ["nvidia-b200"],
    "GB200": ["nvidia-gb200"],
    "L4": ["nvidia-l4"],
    "T4": ["nvidia-tesla-t4"],
    "V100": ["nvidia-tesla-v100"],
}
_NVIDIA_PRODUCTS = {
    "A100": ["NVIDIA-A100-SXM4-40GB", "NVIDIA-A100-PCIE-40GB"],
    "A100-80G": ["NVIDIA-A100-SXM4-80GB", "NVIDIA-A100-80GB-PCIe"],
    "H100": ["NVIDIA-H100-80GB-HBM3", "NVIDIA-H100-PCIe", "NVIDIA-H100-NVL"],
    "H200": ["NVIDIA-H200", "NVIDIA-H200-NVL"],
    "B200": ["NVIDIA-B200"],
    "GB200": ["NVIDIA-GB200"],
    **{name: [f"NVIDIA-{name}"] for name in ("L4", "L40", "L40S", "A10", "A10G", "A30", "A40")},
    **{name: [f"NVIDIA-RTX-{name}"] for name in ("A5000", "A6000")},
    **{f"RTX{number}": [f"NVIDIA-GeForce-RTX-{number}"] for number in (3090, 4090, 5090)},
    "GH200": ["NVIDIA-GH200-480GB", "NVIDIA-GH200-120GB"],
    "T4": ["Tesla-T4"],
    "V100": ["Tesla-V100-SXM2-16GB", "Tesla-V100-SXM2-32GB", "Tesla-V100-PCIE-16GB", "Tesla-V100-PCIE-32GB"],
}
_SPOT_LABELS = {
    "gke": {"cloud.google.com/gke-spot": "true"},
    "eks": {"eks.amazonaws.com/capacityType": "SPOT"},
    "aks": {"kubernetes.azure.com/scalesetpriority": "spot"},
}


def node_labels(cluster: Cluster, resources: ResourceConfig, regions: Sequence[str]) -> dict[str, list[str]]:
    """The values that each of a node's labels may have. Raises if the cluster can have no such node."""
    labels = _device_labels(cluster, resources)
    if resources.variant in _ARM_GPUS:
        labels |= {_ARCHITECTURE: ["arm64"]}
    if resources.spot:
        labels |= {key: [value] for key, value in _spot_labels(cluster).items()}
    # A cluster within one region need not label its nodes, so only a step that names regions gets this.
    return labels | ({"topology.kubernetes.io/region": list(regions)} if resources.regions else {})


def _device_labels(cluster: Cluster, resources: ResourceConfig) -> dict[str, list[str]]:
    for name in (resources.variant, resources.platform):
        if name in cluster.selectors:
            return {key: [value] for key, value in cluster.selectors[name].items()}
    if tpu := parse_tpu(resources.variant):
        if cluster.cloud != "gke":
            raise MarinError(f"TPUs exist only on GKE, and the cloud of the cluster {cluster.name} is {cluster.cloud}")
        return {
            "cloud.google.com/gke-tpu-accelerator": [_GKE_TPUS[tpu.family]],
            "cloud.google.com/gke-tpu-topology": [tpu.topology],
        }
    if resources.platform == "cpu" or resources.variant == "auto":
        return {}
    if cluster.cloud == "gke":
        if resources.variant not in _GKE_GPUS:
            raise MarinError(
                f"GKE has no label for {resources.variant} GPUs. If the cluster {cluster.name} has some, give their "
                f"nodes' labels as `selectors.{resources.variant}`."
            )
        return {"cloud.google.com/gke-accelerator": _GKE_GPUS[resources.variant]}
    return {"nvidia.com/gpu.product": _NVIDIA_PRODUCTS[resources.variant]}


def _spot_labels(cluster: Cluster) -> Mapping[str, str]:
    labels = cluster.selectors.get("spot", _SPOT_LABELS.get(cluster.cloud))
    if labels is None:
        raise MarinError(
            f"it asks for spot nodes. Give their labels as `selectors.spot` of the cluster {cluster.name}."
        )
    return labels


def jobs(cluster: Cluster, launch: Launch) -> list[dict[str, Any]]:
    """One Job, or one for each slice of TPUs: a slice's pods must all land in one node pool."""
    request = launch.request
    tpu = parse_tpu(request.handle.resources.variant)
    size = min(tpu.hosts, request.count) if tpu else request.count
    return [_job(cluster, launch, first, size) for first in range(0, request.count, size)]


def _job(cluster: Cluster, launch: Launch, first_rank: int, size: int) -> dict[str, Any]:
    request, resources = launch.request, launch.request.handle.resources
    name = launch.name + (f"-{first_rank // size}" if size < request.count else "")
    own_labels, own_annotations = (_overridden({}, cluster, resources, key) for key in ("labels", "annotations"))
    labels = (
        own_labels
        | OWNER_LABELS
        | {
            JOB_LABEL: launch.name,
            FIRST_RANK_LABEL: str(first_rank),
            RUN_LABEL: request.dagster_run or "",
        }
    )
    annotations = own_annotations | {
        "marin/artifact": str(request.handle),
        LEASE_ANNOTATION: request.lease.path,
        HOLDER_ANNOTATION: request.lease.holder,
    }
    spec = _pod(cluster, launch, first_rank, size)
    if resources.platform == "tpu" and size > 1:
        labels[_SLICE_LABEL] = name
        spec["affinity"] |= _exclusive_node_pool(name)
    pod_annotations = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false"} | own_annotations
    pod = {
        "metadata": {"labels": labels, "annotations": pod_annotations},
        "spec": _overridden(_merge(spec, cluster.pod), cluster, resources, "pod"),
    }
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": name, "labels": labels, "annotations": annotations},
        "spec": {
            "completionMode": "Indexed",
            "completions": size,
            "parallelism": size,
            "backoffLimit": 0,  # A lone pod cannot rejoin the others. The coordinator restarts them all.
            "ttlSecondsAfterFinished": _KEEP_FINISHED_SECONDS,
            "template": pod,
        },
    }


def _exclusive_node_pool(job: str) -> dict[str, Any]:
    """A Job's first pod claims a pool. Otherwise two Jobs could each take a part of one slice, and neither start."""
    pool = {"topologyKey": "cloud.google.com/gke-nodepool"}
    others = [{"key": _SLICE_LABEL, "operator": "Exists"}, {"key": _SLICE_LABEL, "operator": "NotIn", "values": [job]}]
    in_any_namespace: dict[str, Any] = {"namespaceSelector": {}}
    return {
        "podAffinity": {_REQUIRED: [{"labelSelector": {"matchLabels": {_SLICE_LABEL: job}}, **pool}]},
        "podAntiAffinity": {_REQUIRED: [{"labelSelector": {"matchExpressions": others}, **in_any_namespace, **pool}]},
    }


def _pod(cluster: Cluster, launch: Launch, first_rank: int, size: int) -> dict[str, Any]:
    resources = launch.request.handle.resources
    labels = node_labels(cluster, resources, launch.regions)
    choices = [{"key": key, "operator": "In", "values": values} for key, values in labels.items() if len(values) > 1]
    affinity = {"nodeAffinity": {_REQUIRED: {"nodeSelectorTerms": [{"matchExpressions": choices}]}}} if choices else {}
    taints = [*_accelerators(resources), *(_spot_labels(cluster) if resources.spot else ())]
    taints += [_ARCHITECTURE] if _ARCHITECTURE in labels else []
    container = _merge(_container(cluster, launch, first_rank, size), cluster.container)
    return {
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": STOP_GRACE_SECONDS,
        "nodeSelector": {key: values[0] for key, values in labels.items() if len(values) == 1},
        "affinity": affinity,
        "tolerations": [{"key": key, "operator": "Exists"} for key in taints],
        "securityContext": {"seccompProfile": {"type": "RuntimeDefault"}},
        "volumes": [{"name": "shared-memory", "emptyDir": {"medium": "Memory"}}],
        "containers": [_overridden(container, cluster, resources, "container")],
    }


def _container(cluster: Cluster, launch: Launch, first_rank: int, size: int) -> dict[str, Any]:
    resources = launch.request.handle.resources
    limits = _accelerators(resources)
    limits |= {"memory": str(size_bytes(resources.ram))} if resources.ram else {}
    limits |= {"ephemeral-storage": str(size_bytes(resources.disk))} if resources.disk else {}
    requests = {"cpu": f"{round(1000 * (resources.cpu or _DEFAULT_CPU))}m", "memory": str(size_bytes(_DEFAULT_RAM))}
    variables = {"MARIN_FIRST_RANK": first_rank, **({"MARIN_SLICE_HOSTS": size} if resources.platform == "tpu" else {})}
    return {
        "name": "worker",
        "image": str(cluster.image).replace("{platform}", resources.platform),
        # Kubernetes would expand $(NAME), and so put a secret where a path has such text.
        "command": ["python", *(argument.replace("$", "$$") for argument in launch.arguments)],
        "env": [
            {"name": "MARIN_HOST_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
            *({"name": name, "value": str(value)} for name, value in variables.items()),
        ],
        "envFrom": [{"secretRef": {"name": launch.name}}],
        "resources": {"requests": requests | limits, "limits": limits},
        "securityContext": {"allowPrivilegeEscalation": False},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [{"name": "shared-memory", "mountPath": "/dev/shm"}],
    }


def _accelerators(resources: ResourceConfig) -> dict[str, str]:
    if tpu := parse_tpu(resources.variant):
        return {"google.com/tpu": str(tpu.chips // tpu.hosts)}
    return {"nvidia.com/gpu": str(resources.count)} if resources.platform == "gpu" else {}


def secret(name: str, values: Mapping[str, str], owner: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """With the metadata of a Job as its owner, it is deleted when that is, whatever becomes of the coordinator."""
    owners = [{"apiVersion": "batch/v1", "kind": "Job", "name": owner["name"], "uid": owner["uid"]}] if owner else []
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": name, "labels": OWNER_LABELS, "ownerReferences": owners},
        "immutable": True,
        "data": {key: base64.b64encode(os.fsencode(value)).decode() for key, value in values.items()},
    }


def _overridden(ours: dict[str, Any], cluster: Cluster, resources: ResourceConfig, key: str) -> dict[str, Any]:
    return functools.reduce(_merge, overrides_for(cluster.overrides, resources, key), ours)


def _merge(ours: Any, theirs: Any) -> Any:
    """The user's sections are merged into ours, their lists are appended, and their values win."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return ours | {key: _merge(ours.get(key), value) for key, value in theirs.items()}
    return ours + theirs if isinstance(ours, list) and isinstance(theirs, list) else theirs
