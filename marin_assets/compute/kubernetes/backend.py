"""Creating a job's Jobs, diagnosing their pods, and deleting them."""

import contextlib
import re
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from marin_assets.accelerators import GPUS
from marin_assets.artifacts.graph.resources import ResourceConfig
from marin_assets.compute.backend import EVICTED_STATUS, ORPHANED_STATUS, ClusterResource, Launch, Probe
from marin_assets.compute.clusters import Cluster
from marin_assets.compute.job_request import WorkerLost
from marin_assets.compute.kubernetes import manifests
from marin_assets.compute.kubernetes.api import Namespace, is_in_pod
from marin_assets.errors import MarinError, Unavailable

_FATAL_REASONS = ("ErrImageNeverPull", "InvalidImageName")
_RETRYABLE_REASONS = ("ErrImagePull", "ImagePullBackOff", "CreateContainerConfigError", "CreateContainerError")
_OVER_LIMIT = re.compile("limit|Container worker was using")
_RETRY_SECONDS = 120
_QUIET_SECONDS = 15
_NEEDED_VERBS = {"job": ("create", "delete", "get", "list"), "pod": ("list",), "secret": ("create", "delete")}


class Kubernetes:
    def __init__(self, cluster: Cluster, home: str | None) -> None:
        self._cluster, self._home = cluster, home
        self._namespaces: dict[str | None, Namespace] = {}

    def _context(self, region: str | None) -> str | None:
        described = self._cluster.regions.get(region or "")
        return (described and described.context) or self._cluster.context

    def _namespace(self, context: str | None) -> Namespace:
        if context not in self._namespaces:
            self._namespaces[context] = Namespace(context, self._cluster.namespace)
        return self._namespaces[context]

    def check(self, resources: ResourceConfig, regions: Sequence[str]) -> None:
        manifests.node_labels(self._cluster, resources, regions)
        limit = (
            GPUS[resources.variant].per_host if resources.variant in GPUS else max(g.per_host for g in GPUS.values())
        )
        if resources.platform == "gpu" and resources.count > limit:
            raise MarinError(
                f"it asks for {resources.count} GPUs in each pod, and no node has over {limit}. Use replicas."
            )
        self._reachable_namespace(next(iter(regions), None))

    def _reachable_namespace(self, region: str | None) -> Namespace:
        if is_in_pod() and self._context(region) != self._context(self._home):
            raise MarinError(f"{region} is another Kubernetes cluster, which a run in this one cannot reach")
        return self._namespace(self._context(region))

    def check_access(self, region: str | None) -> str:
        """Ask the API server whether these credentials have every right that a coordinator uses."""
        namespace = self._reachable_namespace(region)
        needed = [(verb, kind) for kind, verbs in _NEEDED_VERBS.items() for verb in verbs]
        where = f"the namespace {namespace.name} at {namespace.host}"
        if denied := [f"{verb} {kind}s" for verb, kind in needed if not namespace.allows(verb, kind)]:
            raise MarinError(
                f"you may not {', '.join(denied)} in {where}. Check `context` and `namespace`, or have the role "
                "marin-coordinator of deploy/kubernetes/rbac.yaml bound to you."
            )
        return f"you may manage Jobs and Secrets, and list pods, in {where}"

    @contextlib.contextmanager
    def launch(self, launch: Launch) -> Iterator[Probe]:
        namespace = self._namespace(self._context(next(iter(launch.regions), None)))
        jobs = manifests.jobs(self._cluster, launch)
        try:
            created = [namespace.create(job) for job in jobs]
            namespace.create(manifests.secret(launch.name, launch.secrets, created[0]["metadata"]))
            pods = f"{launch.request.count} pod" + "s" * (launch.request.count > 1)
            launch.request.notify(f"started the Job {launch.name} with {pods} in the namespace {namespace.name}")
            yield _Pods(namespace, launch).probe
        finally:
            for name in (job["metadata"]["name"] for job in jobs):
                try:
                    namespace.delete("job", name)
                except Unavailable as error:
                    launch.request.notify(f"the Job {name} is left for `marin-assets cluster sweep`: {error}")
                except MarinError:
                    break  # It was not allowed to be made either.

    def owned(self, prefixes: Collection[str]) -> list[ClusterResource]:
        return [
            ClusterResource(
                name=job["metadata"]["name"],
                place=context or "",
                lease=job["metadata"].get("annotations", {}).get(manifests.LEASE_ANNOTATION, ""),
                holder=job["metadata"].get("annotations", {}).get(manifests.HOLDER_ANNOTATION, ""),
                run=job["metadata"]["labels"].get(manifests.RUN_LABEL, ""),
            )
            for context in set(map(self._context, self._cluster.regions or [None]))
            for job in self._namespace(context).list("job", manifests.OWNER_LABELS)
        ]

    def delete(self, owned: ClusterResource) -> None:
        self._namespace(owned.place or None).delete("job", owned.name)

    def put_secret(self, name: str, values: Mapping[str, str]) -> None:
        self._namespace(self._context(self._home)).create(manifests.secret(name, values))

    def take_secret(self, name: str) -> Mapping[str, str]:
        return {}  # The run's pod has it in its environment, so nobody needs the right to read Secrets.

    def delete_secret(self, name: str) -> None:
        self._namespace(self._context(self._home)).delete("secret", name)


class _Pods:
    def __init__(self, namespace: Namespace, launch: Launch) -> None:
        self._namespace, self._launch = namespace, launch
        self._began = time.monotonic()
        self._seen: set[int] = set()
        self._reported: set[str] = set()
        self._failing_since: dict[int, float] = {}

    def probe(self, ranks: Collection[int]) -> dict[int, MarinError]:
        labels = {manifests.JOB_LABEL: self._launch.name}
        try:
            pods = {_rank(pod): pod for pod in self._namespace.list("pod", labels)}
            jobs = {_first_rank(job): job for job in self._namespace.list("job", labels)}
        except Unavailable:
            return {}  # Pods outlive a control plane that is being upgraded, and their heartbeats still arrive.
        self._seen.update(pods)
        errors = {}
        for rank in ranks:
            job = next((job for first, job in jobs.items() if first <= rank < first + job["spec"]["completions"]), None)
            if job is None:
                errors[rank] = MarinError(f"its Job {self._launch.name} was deleted")
            elif error := self._diagnose(rank, pods[rank]) if rank in pods else self._diagnose_missing_pod(rank, job):
                errors[rank] = error
        return errors

    def _diagnose_missing_pod(self, rank: int, job: dict[str, Any]) -> MarinError | None:
        if rank in self._seen or job.get("status", {}).get("failed"):
            return WorkerLost(f"the pod of worker {rank} was deleted")
        name = job["metadata"]["name"]
        self._explain_wait(f"its pods have not been created. `kubectl describe job {name}` says why, such as a quota.")
        return None

    def _diagnose(self, rank: int, pod: dict[str, Any]) -> MarinError | None:
        name, status = pod["metadata"]["name"], pod.get("status", {})
        worker: dict = next((each for each in status.get("containerStatuses", ()) if each["name"] == "worker"), {})
        ended, waiting = worker.get("state", {}).get("terminated"), worker.get("state", {}).get("waiting", {})
        conditions = {each["type"]: each for each in status.get("conditions", ())}
        if ended and ended.get("reason") == "OOMKilled":
            return MarinError(f"its pod {name} ran out of memory. Ask for more with ram=.")
        if status.get("reason") == "Evicted" and _OVER_LIMIT.search(status.get("message", "")):
            return MarinError(f"its pod {name} used too much. Ask for more with ram= or disk=. {status['message']}")
        if ended and ended["exitCode"] == ORPHANED_STATUS:
            return WorkerLost(f"the pod {name} lost touch with its coordinator")
        if status.get("phase") in ("Failed", "Succeeded"):
            was_preempted = (
                "deletionTimestamp" in pod["metadata"] or "DisruptionTarget" in conditions or "reason" in status
            )
            if not ended or was_preempted or ended["exitCode"] == EVICTED_STATUS:
                return WorkerLost(f"the pod {name} was {'evicted' if 'reason' in status else 'deleted or preempted'}")
            last_output = "".join(f": {line}" for line in ended.get("message", "").strip().splitlines()[-1:])
            return MarinError(f"its pod {name} exited with status {ended['exitCode']} and left no result{last_output}")
        if waiting.get("reason") in (*_FATAL_REASONS, *_RETRYABLE_REASONS):
            seconds = time.monotonic() - self._failing_since.setdefault(rank, time.monotonic())
            if waiting["reason"] in _FATAL_REASONS or seconds > _RETRY_SECONDS:
                return MarinError(f"its pod {name} cannot start: {waiting.get('message') or waiting['reason']}")
            self._explain_wait(waiting.get("message") or waiting["reason"])
        elif conditions.get("PodScheduled", {}).get("status") == "False":
            self._explain_wait(conditions["PodScheduled"].get("message", "no node fits").partition(" preemption:")[0])
        return None

    def _explain_wait(self, cause: str) -> None:
        if cause not in self._reported and time.monotonic() - self._began > _QUIET_SECONDS:
            self._reported.add(cause)
            self._launch.request.notify(f"waiting for Kubernetes: {cause}")


def _first_rank(item: dict[str, Any]) -> int:
    return int(item["metadata"]["labels"][manifests.FIRST_RANK_LABEL])


def _rank(pod: dict[str, Any]) -> int:
    return _first_rank(pod) + int(pod["metadata"]["annotations"]["batch.kubernetes.io/job-completion-index"])
