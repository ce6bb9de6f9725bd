"""The `sweeper` sensor, which deletes orphans: what a dead coordinator left running on the cluster."""

import json

import dagster as dg

from marin_assets.artifacts.store.lease import lease_seconds
from marin_assets.compute.orphans import delete_orphans, prefixes_of
from marin_assets.orchestration.assets.graph import Graph


def orphan_sensor(graph: Graph) -> dg.SensorDefinition:
    store, compute = graph.store, graph.compute

    @dg.sensor(
        name=graph.own_name("sweeper"),
        minimum_interval_seconds=int(lease_seconds()),
        default_status=dg.DefaultSensorStatus.RUNNING,
        description="Deletes the jobs and TPU slices whose coordinator is gone. It starts no run.",
    )
    def tick(context: dg.SensorEvaluationContext) -> dg.SensorResult:
        seen_leases = json.loads(context.cursor or "{}")
        result = delete_orphans(compute.backend, prefixes_of(compute.cluster, store.prefix), seen_leases)
        notes = [*(f"deleted {owned.name}" for owned in result.deleted), *result.failures]
        return dg.SensorResult(
            skip_reason="; ".join(notes) or "nothing to delete", cursor=json.dumps(result.seen_leases)
        )

    return tick
