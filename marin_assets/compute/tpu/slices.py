"""One job's slices: getting them in whichever zone has capacity, watching them, and releasing them."""

import contextlib
import time
import uuid
from collections.abc import Callable, Collection, Sequence

from google.api_core import exceptions
from google.cloud import tpu_v2

from marin_assets.artifacts.store.lease import lease_seconds
from marin_assets.compute.backend import Launch
from marin_assets.compute.clusters import Cluster
from marin_assets.compute.job_request import WorkerLost
from marin_assets.compute.tpu.queued_resource import node_names, queued_resource
from marin_assets.compute.tpu.records import remove_record, write_record
from marin_assets.compute.tpu.service import RPC_OPTIONS, ZONE_REFUSALS, Service, cause_of, reporting_errors
from marin_assets.errors import Interrupted, MarinError, Unavailable

_ZONE_SECONDS = 600
_SERVICE_SECONDS = 1800
"""The longest that provisioning or deleting is waited for."""
# DEADLINE_EXCEEDED, RESOURCE_EXHAUSTED, INTERNAL and UNAVAILABLE: the service's ways to say that a zone is full.
_NO_CAPACITY = (4, 8, 13, 14)
_PERMISSION_DENIED = 7
_LOST_NODE_STATES = ("PREEMPTED", "TERMINATED", "STOPPING", "STOPPED", "REPAIRING", "HIDING", "HIDDEN")


class _ZoneFull(MarinError):
    pass


class _NoQuota(_ZoneFull):
    pass


class _ZoneClosed(_ZoneFull):
    """The zone refuses this request, so waiting would not help. Another zone may take it."""


class Slices:
    def __init__(self, cluster: Cluster, service: Service, launch: Launch) -> None:
        self._cluster, self._service, self._launch, self._request = cluster, service, launch, launch.request
        self._tries = 0
        self._may_appear_until = 0.0
        """Until then its creation may be in progress, so "not found" does not mean that it is gone."""
        self.name: str | None = None
        """The queued resource's full name, from just before it may exist until it is known to be gone."""

    def acquire(self, zones: Sequence[str], is_quota_ours: Callable[[], bool]) -> None:
        """Try the zones in turn for `wait_minutes`. Quota is waited for only if another step of ours holds it."""
        variant, seconds = self._request.handle.resources.variant, 60 * self._cluster.wait_minutes
        deadline, timeout = time.monotonic() + seconds, min(_ZONE_SECONDS, seconds / len(zones))
        refusals: dict[str, _ZoneFull] = {}
        while True:
            was_quota_ours = is_quota_ours()
            zones = [zone for zone in zones if not isinstance(refusals.get(zone), _ZoneClosed)]
            for zone in zones:
                try:
                    return self._acquire_in(zone, timeout if len(zones) > 1 else deadline - time.monotonic())
                except _ZoneFull as refusal:
                    if zone not in refusals:
                        self._request.notify(f"no {variant} in {zone}: {refusal}")
                    refusals[zone] = refusal
                    self.release()
            causes = "; ".join(f"{zone}: {refusal}" for zone, refusal in refusals.items())
            if all(isinstance(refusal, _ZoneClosed) for refusal in refusals.values()):
                raise MarinError(f"every zone refused a {variant} ({causes})")
            is_all_quota = all(isinstance(refusal, _NoQuota | _ZoneClosed) for refusal in refusals.values())
            if is_all_quota and not (was_quota_ours or is_quota_ours()):
                raise MarinError(f"the project {self._cluster.project} lacks the quota for {variant} ({causes})")
            self._pause(min(lease_seconds(), deadline - time.monotonic()))
            if time.monotonic() >= deadline:
                raise MarinError(f"no zone had a {variant} within wait_minutes={seconds / 60:g} ({causes})")

    def _pause(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while not (self._request.should_stop() or self._request.should_kill()):
            if time.monotonic() >= until:
                return
            time.sleep(0.1)
        raise Interrupted

    def _acquire_in(self, zone: str, timeout: float) -> None:
        self._pause(0)
        self._tries += 1
        parent, own_id = self._service.zone(zone), f"{self._launch.name}-{self._tries}"
        name = f"{parent}/queuedResources/{own_id}"
        resource = queued_resource(self._cluster, self._service, self._launch, name, timeout)
        body = {"parent": parent, "queued_resource_id": own_id, "queued_resource": resource}
        write_record(self._request, name)
        self.name, self._may_appear_until = name, time.monotonic() + 3 * lease_seconds()
        with reporting_errors(f"create a TPU in {zone}"):
            try:
                operation = self._service.tpu.create_queued_resource(
                    body | {"request_id": str(uuid.uuid4())}, **RPC_OPTIONS
                )
            except exceptions.TooManyRequests as error:
                self._forget(name)
                raise _NoQuota(cause_of(error)) from None
            except ZONE_REFUSALS as error:
                self._forget(name)
                raise _refusal(_PERMISSION_DENIED, cause_of(error)) from None
            except exceptions.Unauthorized:
                self._forget(name)
                raise
        began, last_state = time.monotonic(), ""
        while True:
            with contextlib.suppress(Unavailable):
                with reporting_errors(f"follow {name}"):
                    failure = operation.operation.error if operation.done() else None
                found = self._service.resource(name)
                state = found.state.state.name if found else "CREATING"
                if found or failure is not None:
                    self._may_appear_until = 0
                if found and state == "FAILED":
                    failure = found.state.failed_data.error
                if failure is not None and (failure.code or state == "FAILED"):
                    raise _refusal(failure.code, failure.message)
                if state != last_state and state in ("WAITING_FOR_RESOURCES", "PROVISIONING", "ACTIVE"):
                    self._request.notify(f"{own_id} in {zone}: {state.lower().replace('_', ' ')}")
                if (last_state := state) == "ACTIVE":
                    return
            if last_state in ("SUSPENDING", "SUSPENDED"):
                raise _ZoneFull("it was preempted before it started")
            if last_state == "DELETING":
                raise MarinError(f"its queued resource {own_id} was deleted")
            if time.monotonic() - began > timeout + _SERVICE_SECONDS * (last_state == "PROVISIONING"):
                raise _ZoneFull("no capacity came free in time")
            self._pause(lease_seconds() / 12)

    def _forget(self, name: str) -> None:
        """It is known not to exist."""
        self.name = None
        remove_record(self._request, name)

    def probe(self, ranks: Collection[int]) -> dict[int, MarinError]:
        try:
            error = self._diagnose()
        except Unavailable:
            return {}  # The hosts' heartbeats still say whether they live.
        return dict.fromkeys(ranks, error) if error else {}

    def _diagnose(self) -> MarinError | None:
        assert self.name is not None
        found, own_id = self._service.resource(self.name), self.name.rpartition("/")[2]
        if found is None or found.state.state.name == "DELETING":
            return MarinError(f"its queued resource {own_id} was deleted")
        if found.state.state.name != "ACTIVE":
            return WorkerLost(f"the TPU {own_id} was preempted")
        for node in node_names(self.name, self._request.handle.resources.slice_count):
            with reporting_errors(f"look up {node}"):
                try:
                    state = tpu_v2.Node.State(self._service.tpu.get_node(name=node, **RPC_OPTIONS).state).name
                except exceptions.NotFound:
                    state = "TERMINATED"
            if state in _LOST_NODE_STATES:
                return WorkerLost(f"the TPU {own_id} was {'preempted' if state == 'PREEMPTED' else 'taken down'}")
            if error := self._service.start_up_error(node):
                return MarinError(f"its TPU VM could not run it: {error}")
        return None

    def release(self) -> None:
        """Waits until it is gone, because it holds quota until then."""
        deadline, cause = time.monotonic() + _SERVICE_SECONDS, ""
        while self.name:
            try:
                found = self._service.resource(self.name)
                if found is None and time.monotonic() > self._may_appear_until:
                    self._forget(self.name)
                    return
                self._may_appear_until = 0 if found else self._may_appear_until
                if (
                    found
                    and found.state.state.name != "DELETING"
                    and not self._service.delete_resource(self.name)
                    and not cause
                ):
                    cause = "it cannot be deleted until it has been provisioned"
                    self._request.notify(f"waiting to delete {self.name.rpartition('/')[2]}: {cause}")
            except Unavailable as error:
                cause = str(error)
            except MarinError as error:
                cause, deadline = str(error), 0
            if self._request.should_kill() or time.monotonic() > deadline:
                self._request.notify(
                    f"warning: {self.name} may still exist ({cause or 'its deletion has begun'}). "
                    "Its watchdog or `marin-assets cluster sweep` deletes it."
                )
                self.name = None
                return
            time.sleep(lease_seconds() / 30)


def _refusal(code: int, message: str) -> _ZoneFull:
    if "quota" in message.lower():
        return _NoQuota(message)
    if code in _NO_CAPACITY or not code:
        return _ZoneFull(message or "it failed to start")
    return _ZoneClosed(message)
