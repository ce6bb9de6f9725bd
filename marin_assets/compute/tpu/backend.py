"""Checking requests for TPU VMs, running jobs on them, and finding those that are ours."""

import contextlib
import datetime
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cache
from typing import TypeVar

from google.cloud import tpu_v2

from marin_assets.artifacts.graph.resources import ResourceConfig, size_bytes
from marin_assets.compute.backend import OWNER, OWNER_LABEL, ClusterResource, Launch, Probe, unique_name
from marin_assets.compute.clusters import Cluster
from marin_assets.compute.tpu.queued_resource import HOLDER_KEY, LEASE_KEY, RUN_LABEL, network_of
from marin_assets.compute.tpu.records import reconcile_records
from marin_assets.compute.tpu.service import ZONE_REFUSALS, Service
from marin_assets.compute.tpu.slices import Slices
from marin_assets.errors import MarinError, Unavailable

Answer = TypeVar("Answer")

_DISK = "100g"
_SUBMITTED_SECRET_LIFETIME = datetime.timedelta(days=7)
_CHECK_SECRET_LIFETIME = datetime.timedelta(minutes=10)


class TpuVms:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._service = cluster, Service(cluster)
        self._offers = cache(self._service.offers)
        self._live: list[Slices] = []

    def _zones_in(self, regions: Sequence[str]) -> list[str]:
        return [
            zone
            for region in regions
            for zone in self._cluster.regions[region].zones
            or [zone for zone in self._service.zones if zone.rpartition("-")[0] == region]
        ]

    def _zones_with(self, variant: str, regions: Sequence[str]) -> list[str]:
        answers = _ask_zones(self._zones_in(regions), lambda zone: self._offers(zone, variant))
        return [zone for zone, is_offered in answers.items() if is_offered]

    def check(self, resources: ResourceConfig, regions: Sequence[str]) -> None:
        if resources.platform != "tpu":
            raise MarinError(f"it asks for a GPU, and the cluster {self._cluster.name} has only TPU VMs")
        if size_bytes(resources.disk) > size_bytes(_DISK):
            raise MarinError(f"it asks for disk={resources.disk!r}, and a TPU VM has {_DISK}")
        network_of(self._cluster)
        if not self._zones_with(resources.variant, regions):
            others = [region for region in self._cluster.regions if self._zones_with(resources.variant, [region])]
            advice = f"It is in {', '.join(others)}: pick one with --region." if others else "Nor does another region."
            raise MarinError(f"no zone of {' or '.join(regions)} has {resources.variant}. {advice}")

    def check_access(self, region: str | None) -> str:
        """List the region's queued resources, and make and delete a secret. No TPU is asked for."""
        network_of(self._cluster)
        project, regions = self._cluster.project, [region] if region else list(self._cluster.regions)
        try:
            zones = self._resources_in(regions)
            self._service.put_secret(name := unique_name("check"), {}, _CHECK_SECRET_LIFETIME)
            self._service.delete_secret(name)
        except Unavailable:
            raise
        except MarinError as error:
            raise MarinError(
                f"{str(error).rstrip('.')}. `deploy/tpu-vm/iam.sh {project} BUCKET` enables the services, and gives "
                "the account marin-coordinator the rights that are needed."
            ) from error
        if not zones:
            raise MarinError(f"{project} has no zone with TPUs in {' or '.join(regions)}. Check `regions`.")
        count = sum(map(len, zones.values()))
        resources = f"{count} queued resource" + "s" * (count != 1)
        return f"the project {project} has {resources} in {', '.join(zones)}, and you may make and delete secrets"

    @contextlib.contextmanager
    def launch(self, launch: Launch) -> Iterator[Probe]:
        slices = Slices(self._cluster, self._service, launch)
        zones = self._zones_with(launch.request.handle.resources.variant, launch.regions)
        with contextlib.ExitStack() as stack:
            stack.callback(self._discard_secret, launch.name)
            lifetime = datetime.timedelta(minutes=self._cluster.wait_minutes, hours=2)
            self._service.put_secret(launch.name, launch.secrets, lifetime)
            self._live.append(slices)
            stack.callback(self._live.remove, slices)
            stack.callback(slices.release)
            slices.acquire(zones, lambda: any(other.name for other in self._live))
            yield slices.probe

    def _discard_secret(self, name: str) -> None:
        with contextlib.suppress(MarinError):  # It expires anyway.
            self._service.delete_secret(name)

    def _resources_in(self, regions: Sequence[str]) -> dict[str, list[tpu_v2.QueuedResource]]:
        return _ask_zones(self._zones_in(regions), self._service.resources)

    def owned(self, prefixes: Collection[str]) -> list[ClusterResource]:
        listed = {
            zone: {each.name.rpartition("/")[2]: each for each in resources}
            for zone, resources in self._resources_in(list(self._cluster.regions)).items()
        }
        found = [
            owned for zone in listed for name, each in listed[zone].items() if (owned := _by_labels(zone, name, each))
        ]
        for prefix in sorted(prefixes):
            try:
                found += reconcile_records(prefix, str(self._cluster.project), listed)
            except (OSError, MarinError) as error:  # One region's bucket must not keep the others' slices running.
                print(f"warning: the TPUs of the store {prefix} were not looked for: {error}", file=sys.stderr)
        unique = {(owned.place, owned.name): owned for owned in found}
        return [owned for (zone, name), owned in unique.items() if listed[zone][name].state.state.name != "DELETING"]

    def delete(self, owned: ClusterResource) -> None:
        if not self._service.delete_resource(f"{self._service.zone(owned.place)}/queuedResources/{owned.name}"):
            raise MarinError(f"{owned.name} cannot be deleted until it has been provisioned")
        self._discard_secret(owned.name.rpartition("-")[0])

    def put_secret(self, name: str, values: Mapping[str, str]) -> None:
        self._service.put_secret(name, values, _SUBMITTED_SECRET_LIFETIME)

    def take_secret(self, name: str) -> Mapping[str, str]:
        return self._service.read_secret(name)

    def delete_secret(self, name: str) -> None:
        self._service.delete_secret(name)


def _by_labels(zone: str, name: str, resource: tpu_v2.QueuedResource) -> ClusterResource | None:
    """Earlier releases wrote no record. Their slices are known for as long as the service echoes the labels."""
    node = resource.tpu.node_spec[0].node if resource.tpu.node_spec else tpu_v2.Node()
    if node.labels.get(OWNER_LABEL) != OWNER:
        return None
    lease, holder = node.metadata.get(LEASE_KEY, ""), node.metadata.get(HOLDER_KEY, "")
    return ClusterResource(name=name, place=zone, lease=lease, holder=holder, run=node.labels.get(RUN_LABEL, ""))


def _ask_zones(zones: Sequence[str], ask: Callable[[str], Answer]) -> dict[str, Answer]:
    """A zone that is closed to the project is left out. If all are, the first refusal is raised."""
    answers, refusals = {}, []
    for zone in zones:
        try:
            answers[zone] = ask(zone)
        except MarinError as error:
            if not isinstance(error.__cause__, ZONE_REFUSALS):
                raise
            refusals.append(error)
    if refusals and not answers:
        raise refusals[0]
    return answers
