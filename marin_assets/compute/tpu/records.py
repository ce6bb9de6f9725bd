"""Which queued resources are ours, as the store has it. Once one is provisioned, the service echoes only its name.

{prefix}/.locks/.tpus/<project>/<zone>/<name>.json    its lease, the lease's holder, and its Dagster run
"""

import contextlib
import time
from collections.abc import Collection, Mapping

from marin_assets import storage
from marin_assets.compute.backend import ClusterResource
from marin_assets.compute.job_request import JobRequest

_STALE_SECONDS = 86400
"""A record is written before its resource exists, so only an old one shows that the resource has come and gone."""


def _folder(prefix: str, project: str) -> str:
    return storage.join(prefix, ".locks", ".tpus", project)


def _path(request: JobRequest, full_name: str) -> str:
    _, project, _, zone, _, name = full_name.split("/")
    return storage.join(_folder(request.lease.path.partition("/.locks/")[0], project), zone, f"{name}.json")


def write_record(request: JobRequest, full_name: str) -> None:
    content = {"lease": request.lease.path, "holder": request.lease.holder, "run": request.dagster_run or ""}
    storage.write_json(_path(request, full_name), content | {"written": time.time()})


def remove_record(request: JobRequest, full_name: str) -> None:
    with contextlib.suppress(OSError):  # Then it goes once it is stale.
        storage.remove_file(_path(request, full_name))


def reconcile_records(prefix: str, project: str, existing: Mapping[str, Collection[str]]) -> list[ClusterResource]:
    """Of the names that exist in each zone, those that this store records. Stale records of others are removed."""
    folder, found = _folder(prefix, project), []
    for file in storage.list_files(folder):
        zone, _, name = file.removesuffix(".json").partition("/")
        if zone not in existing:
            continue
        with contextlib.suppress(FileNotFoundError):  # Its coordinator has just removed it.
            record = storage.read_json(path := storage.join(folder, file))
            if name in existing[zone]:
                owner = {key: record[key] for key in ("lease", "holder", "run")}
                found.append(ClusterResource(name=name, place=zone, **owner))
            elif time.time() - record["written"] > _STALE_SECONDS:
                with contextlib.suppress(PermissionError):
                    storage.remove_file(path)
    return found
