"""Handing experiments to a deployed Dagster, with the project's files, dependencies and variables."""

import contextlib
import dataclasses
import json
import os
import sys
import uuid
from collections.abc import Callable, Mapping, Sequence

from marin_assets import storage
from marin_assets.artifacts.graph import codec
from marin_assets.artifacts.graph.handle import ArtifactStep, lineage
from marin_assets.artifacts.graph.resources import size_bytes
from marin_assets.artifacts.graph.sources import FileSource
from marin_assets.artifacts.store import Store
from marin_assets.artifacts.user_code.modules import is_project_file, project_modules
from marin_assets.compute.archive import Archive
from marin_assets.compute.backend import unique_name
from marin_assets.compute.bundle import WITHHELD, add_dependencies, find_dependencies, mask_secrets
from marin_assets.compute.placement import Compute
from marin_assets.compute.requirements import Dependencies
from marin_assets.compute.variables import forwarded_variables
from marin_assets.errors import MarinError, shorten_list
from marin_assets.orchestration.deployment.client import EXPERIMENTS_TAG, SECRET_TAG, USER_TAG, Deployment
from marin_assets.orchestration.experiments import experiment_module
from marin_assets.redaction import FORWARDED, secret_values

SUBMITTED_FOLDER = ".submitted"


def submit_experiments(
    deployment: Deployment,
    names: Sequence[str],
    targets: Sequence[ArtifactStep],
    store: Store,
    compute: Compute,
    notify: Callable[[str], None],
) -> str:
    """Returns the run's id."""
    location = deployment.location()
    variables = forwarded_variables(compute.env) if compute.has_backend else {}
    variables[FORWARDED] = ",".join(variables)
    archive = Archive(secret_values(os.environ) | secret_values(variables))
    needs = _dependencies(names)
    for each in needs.values():
        add_dependencies(archive, each, notify if each is needs["cpu"] else lambda text: None)
    archive.add_needed(_local_data(targets, is_elsewhere=compute.has_backend))
    manifest = {
        "experiments": [os.path.relpath(os.path.expanduser(name)) if "/" in name else name for name in names],
        "needs": {platform: dataclasses.asdict(each) for platform, each in needs.items()},
        "directory": os.getcwd(),
        "accelerator": os.environ.get("ACCELERATOR", "cpu"),
        "expected": graph_hashes(targets),
    }
    if compute.has_backend:
        manifest, variables[WITHHELD] = mask_secrets(manifest, variables)
    bundle = storage.join(store.prefix, SUBMITTED_FOLDER, f"{uuid.uuid4().hex}.tar.gz")
    secret = unique_name("submitted") if compute.has_backend else ""
    with contextlib.ExitStack() as undo:
        undo.callback(storage.remove, bundle)
        config = {"bundle": bundle, "sha256": archive.upload(bundle, manifest), "prefix": store.prefix}
        config |= {"user": store.user, "backend": compute.cluster.backend, "region": compute.region or ""}
        tags = {EXPERIMENTS_TAG: " ".join(names), USER_TAG: store.user}
        if secret:
            compute.backend.put_secret(secret, variables)
            undo.callback(compute.backend.delete_secret, secret)
            tags |= {SECRET_TAG: secret} | _pod_tags(compute, secret)
        run_id = deployment.submit(location, config, tags)
        undo.pop_all()
    return run_id


def graph_hashes(targets: Sequence[ArtifactStep]) -> dict[str, str]:
    """Differs between two machines if an experiment means something else on each."""
    return {
        str(handle): storage.hash_json([handle.fingerprint, codec.encode(handle.resources, canonical=True)])
        for handle in lineage(targets)
    }


def check_same(expected: Mapping[str, str], targets: Sequence[ArtifactStep], advice: str) -> None:
    """`expected` has the `graph_hashes` of where it was submitted. An earlier release may have sent none."""
    if expected and (differing := sorted({name for name, _ in expected.items() ^ graph_hashes(targets).items()})):
        raise MarinError(
            f"the experiment is not the same here as where it was submitted: {shorten_list(differing)}. "
            f"If it reads an environment variable, pass that with -e. {advice}"
        )


def _dependencies(names: Sequence[str]) -> dict[str, Dependencies]:
    modules = list(filter(None, map(experiment_module, names)))
    # The deployment loads the experiments again, so it needs whatever loading them has imported here.
    loaded = list(filter(os.path.isfile, project_modules().values()))
    installed = [module.__name__ for module in modules if not is_project_file(module.__file__)]
    paths = list(map(os.path.abspath, sys.path))
    return {
        platform: find_dependencies(loaded if modules else [], installed, platform, paths)
        for platform in ("cpu", "gpu", "tpu")
    }


def _local_data(targets: Sequence[ArtifactStep], is_elsewhere: bool) -> list[str]:
    """A path is part of a recipe as it was written, so only a relative one can mean the same on another machine."""
    paths = []
    for handle in lineage(targets):
        for source in handle.sources:
            if not isinstance(source, FileSource) or not storage.is_local(source.pattern):
                continue
            is_relative = not source.pattern.startswith(("/", "~", "file:"))
            if is_relative and not handle.recipe.adopts:
                location, names = source.find()
                paths += [storage.join(location, name) for name in names]
            elif is_elsewhere or is_relative:
                alternative = "a URL" if handle.recipe.adopts else "a relative path or a URL"
                raise MarinError(
                    f"{handle} reads {source.label}, which a submitted run cannot find. Use {alternative}."
                )
    return paths


def _pod_tags(compute: Compute, secret: str) -> dict[str, str]:
    if compute.cluster.backend != "kubernetes":
        return {}
    size = compute.cluster.coordinator
    memory = {"memory": str(size_bytes(size.memory))} if size.memory else {}
    requests = memory | ({"cpu": f"{round(1000 * size.cpu)}m"} if size.cpu else {})
    container: dict[str, object] = {"env_from": [{"secret_ref": {"name": secret, "optional": True}}]}
    container |= {"resources": {"requests": requests, "limits": memory}} if requests else {}
    return {"dagster-k8s/config": json.dumps({"container_config": container})}
