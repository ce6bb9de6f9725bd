"""Deleting what a lost coordinator left on a cluster.

Something is an orphan only if it has our label, names a lease under one of our prefixes, and that lease has expired or
passed to someone else. Whatever cannot be checked is left alone.
"""

import hashlib
import json
import time
from collections.abc import Collection
from dataclasses import dataclass, field

from marin_assets import storage
from marin_assets.artifacts.store.lease import lease_seconds, read_lease
from marin_assets.compute.backend import Backend, ClusterResource
from marin_assets.compute.clusters import Cluster
from marin_assets.errors import MarinError

SeenLeases = dict[str, tuple[str, float]]
"""For each lease that is held, a hash of its content and when that was first seen."""


@dataclass
class Cleanup:
    deleted: list[ClusterResource] = field(default_factory=list)
    seen_leases: SeenLeases = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)
    seconds: float = 0
    """How much later a second pass could tell which of the held leases have expired."""


def prefixes_of(cluster: Cluster, store_prefix: str) -> set[str]:
    return {store_prefix, *filter(None, map(cluster.prefix_in, [None, *cluster.regions]))}


def delete_orphans(backend: Backend, prefixes: Collection[str], earlier: SeenLeases) -> Cleanup:
    result, folders = Cleanup(), tuple(storage.join(prefix, ".locks/") for prefix in prefixes)
    for owned in backend.owned(prefixes):
        try:
            if owned.lease.startswith(folders) and not _may_be_alive(owned, earlier, result):
                backend.delete(owned)
                result.deleted.append(owned)
        except (OSError, ValueError, MarinError) as error:
            result.failures.append(f"{owned.name} was left: {error}")
    return result


def _may_be_alive(owned: ClusterResource, earlier: SeenLeases, result: Cleanup) -> bool:
    before = time.time()
    content = read_lease(owned.lease).content
    state, mark = json.loads(content or "{}"), hashlib.sha256(content).hexdigest()[:16]
    key, seconds = owned.lease, state.get("seconds", 0)
    if state.get("holder") != owned.holder:
        if not storage.is_local(owned.lease):
            return False
        key, mark, seconds = f"{owned.lease} {owned.holder}", "gone", 0
    if storage.is_local(owned.lease):
        seconds += lease_seconds()  # A shared disk may show an earlier state for that long.
    last_mark, since = earlier.get(key, ("", 0))
    result.seen_leases[key] = mark, since if mark == last_mark else time.time()
    result.seconds = max(result.seconds, seconds)
    return mark != last_mark or before - since < seconds
