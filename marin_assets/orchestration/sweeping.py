"""The sensor that deletes what lost coordinators left on the cluster."""

import json

import dagster as dg

from marin_assets.artifacts.store import Store
from marin_assets.artifacts.store.lease import lease_seconds
from marin_assets.compute.placement import Compute
from marin_assets.compute.sweeper import prefixes_of, sweep


def sweeper_sensor(store: Store, compute: Compute) -> dg.SensorDefinition:
    @dg.sensor(
        name="sweeper",
        minimum_interval_seconds=int(lease_seconds()),
        default_status=dg.DefaultSensorStatus.RUNNING,
        description="Deletes Jobs and TPU slices whose coordinator is gone. It starts no run.",
    )
    def sweeper(context: dg.SensorEvaluationContext) -> dg.SensorResult:
        result = sweep(compute.backend, prefixes_of(compute.cluster, store.prefix), json.loads(context.cursor or "{}"))
        notes = [*(f"deleted {owned.name}" for owned in result.deleted), *result.failures]
        return dg.SensorResult(skip_reason="; ".join(notes) or "nothing to delete", cursor=json.dumps(result.sightings))

    return sweeper
