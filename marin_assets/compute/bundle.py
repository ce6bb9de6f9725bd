"""Packing a request for other machines, with marin-assets itself, the user's project and the local data that it reads.

A worker runs the same copy of marin-assets that its coordinator runs. Its image supplies only the libraries.
"""

import dataclasses
import importlib.metadata
import json
import os
import pathlib
import posixpath
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from marin_assets import storage
from marin_assets.artifacts import user_code
from marin_assets.artifacts.graph import codec
from marin_assets.artifacts.graph.sources import find_files
from marin_assets.artifacts.user_code.modules import is_project_file
from marin_assets.compute.archive import Archive, mirror, mirror_root
from marin_assets.compute.job_request import JobRequest
from marin_assets.compute.mailbox import bundle_path
from marin_assets.compute.project import project_root
from marin_assets.compute.protocol import WorkerRequest
from marin_assets.compute.requirements import Dependencies, Resolver
from marin_assets.compute.shared_disk import take_snapshot
from marin_assets.redaction import FORWARDED, redact, redactor, secret_values

WITHHELD = "_MARIN_WITHHELD"
"""Carries, with the other secrets, the strings that were taken out of the manifest."""

submitted_dependencies: dict[str, Dependencies] = {}
"""For each platform, in the process of a submitted run: only the machine that it came from could work them out."""

_PACKAGE = pathlib.Path(__file__).parents[1]
_MARK = "\x01marin-withheld "


def upload_bundle(request: JobRequest, variables: Mapping[str, str], shares_disk: bool) -> tuple[str, dict[str, str]]:
    """Returns the bundle's SHA-256, and the variables that must reach the hosts through a secret store.

    Hosts that share this machine's disk use its environment and its data where they are.
    """
    variables = {**variables, FORWARDED: ",".join(variables)}
    archive = Archive(secret_values(os.environ) | secret_values(variables))
    library = _add_library(archive)
    codes = codec.code_in(request.handle.recipe)
    sources = [path for code in codes for path in user_code.source_files(code, request.handle.analyses)]
    sources = [path for path in sources if is_project_file(path) and not is_inside(path, [str(_PACKAGE)])]
    references = codec.code_references(request.worker.config)
    installed = [each["module"] for each in references if not is_project_file(each["file"])]
    needs = find_dependencies(sources, installed, request.handle.resources.platform, request.worker.python_path)
    add_dependencies(archive, needs, request.notify)
    worker = request.worker if shares_disk else _with_staged_data(request)
    manifest = {
        "request": dataclasses.asdict(worker) | {"python_path": []},
        "needs": dataclasses.asdict(needs) | {"files": []} | ({"lines": []} if shares_disk else {}),
        "directory": os.getcwd(),
        "folder": request.folder,
        "count": request.count,
        "lease": [request.lease.path, request.lease.holder],
        "shared": _shared_files(request) if shares_disk else None,
    }
    manifest, withheld = mask_secrets(manifest, variables, always=worker.arguments[1:])
    digest = archive.upload(bundle_path(request.folder), {**manifest, "library": library})
    return digest, variables | {WITHHELD: withheld}


def find_dependencies(
    files: Sequence[str], modules: Sequence[str], platform: str, python_path: Iterable[str]
) -> Dependencies:
    """The dependencies of the user's code: some files of projects, and some modules of installed packages."""
    if submitted_dependencies and (files or modules):
        return submitted_dependencies[platform]
    resolver = Resolver(platform)
    for file in files:
        resolver.add_project(project_root(file))
    for module in modules:
        resolver.add_module(module)
    needs = resolver.needs
    own_paths = [path for path in python_path if is_inside(path, needs.projects) and is_project_file(f"{path}/.py")]
    paths = list(dict.fromkeys([*own_paths, *needs.import_paths]))
    return dataclasses.replace(needs, files=[*files, *needs.files], import_paths=paths)


def add_dependencies(archive: Archive, needs: Dependencies, notify: Callable[[str], None]) -> None:
    archive.add_needed(filter(os.path.isfile, needs.files))
    for root in needs.projects:
        archive.add_project(root, notify)


def is_inside(path: str, folders: Iterable[str]) -> bool:
    return any(pathlib.Path(path).is_relative_to(folder) for folder in folders)


def _add_library(archive: Archive) -> str:
    """It stays what it is here, a checkout or an installed package, because the hash of user code depends on that."""
    parent = mirror(str(_PACKAGE.parent)) if is_project_file(__file__) else "site-packages"
    for name in storage.list_files(str(_PACKAGE)):
        if "__pycache__" not in name:
            archive.add_bytes(f"{parent}/marin_assets/{name}", (_PACKAGE / name).read_bytes())
    version = importlib.metadata.version("marin-assets")
    archive.add_bytes(
        f"metadata/marin_assets-{version}.dist-info/METADATA", f"Name: marin-assets\nVersion: {version}\n".encode()
    )
    return parent


def _shared_files(request: JobRequest) -> dict[str, Any]:
    """What a host must see before it starts its worker."""
    worker = request.worker
    read = [storage.join(state["location"], name) for state in worker.sources.values() for name in state["files"]]
    places = [*worker.inputs.values(), *(state["location"] for state in worker.sources.values() if state["files"])]
    return {
        "places": list(filter(storage.is_local, places)),
        "snapshot": take_snapshot(filter(storage.is_local, [*read, *worker.inputs.values(), worker.output])),
        "is_resumable": request.handle.recipe.resumable,
    }


def _with_staged_data(request: JobRequest) -> WorkerRequest:
    """Local files that the step reads go to the job's folder in the bucket."""
    staged: list[str] = []

    def stage(location: str, names: Iterable[str]) -> str:
        if not staged:
            request.notify("copying the local files that it reads to the bucket")
        staged.append(storage.join(request.folder, "staged", str(len(staged)), posixpath.basename(location)))
        storage.copy_files(location, staged[-1], names)
        return staged[-1]

    sources = {
        label: state | {"location": stage(state["location"], state["files"])}
        for label, state in request.worker.sources.items()
        if state["files"] and storage.is_local(state["location"])
    }
    inputs = {
        name: stage(*find_files(path, lambda name: True, with_hidden=True))
        for name, path in request.worker.inputs.items()
        if storage.is_local(path)
    }
    worker = request.worker
    return dataclasses.replace(worker, sources=worker.sources | sources, inputs=worker.inputs | inputs)


def mask_secrets(manifest: dict[str, Any], variables: Mapping[str, str], always: Iterable[str] = ()) -> tuple[Any, str]:
    """Replace each string that holds a secret with a placeholder. Also returns what those stand for."""
    redactors, private = [redactor(), redactor(variables)], set(always)
    marks: dict[str, str] = {}

    def mask(text: str) -> str:
        if text not in private and all(hide(text) == text for hide in redactors):
            return text
        return marks.setdefault(text, f"{_MARK}{len(marks)}")

    return redact(manifest, mask), json.dumps({mark: text for text, mark in marks.items()})


def unmask_secrets(manifest: dict[str, Any]) -> dict[str, Any]:
    texts = json.loads(os.environ.pop(WITHHELD, "{}"))
    return redact(manifest, lambda text: texts.get(text, text))


def unpacked(manifest: dict[str, Any], folder: str) -> tuple[WorkerRequest, Dependencies]:
    """With the paths of code leading into the unpacked bundle."""
    request, needs = (
        WorkerRequest(**manifest["request"]),
        Dependencies(**manifest["needs"]).moved(files := mirror_root(folder)),
    )

    def moved(paths: Iterable[str]) -> list[str]:
        return list(filter(os.path.exists, (files + path for path in paths)))

    for reference in codec.code_references(request.config):
        # A file that is not in the bundle belongs to an installed package, which is imported by its name.
        reference.update(file="".join(moved([reference["file"]])), roots=moved(reference["roots"]))
    return dataclasses.replace(request, python_path=[os.path.join(folder, "metadata"), *needs.import_paths]), needs
