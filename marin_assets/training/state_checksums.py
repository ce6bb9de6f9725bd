"""The checksums in a saved state's folder. Each process that writes lists its files, in the format of `sha256sum`."""

import re
from collections.abc import Mapping, Set

import jax

from marin_assets import storage
from marin_assets.training.processes import in_any_process

SUFFIX = ".sha256"
_LINE = re.compile(r"([0-9a-f]{64})  (.+)\n")


def write_checksums(folder: str, checksums: Mapping[str, str]) -> None:
    lines = "".join(f"{checksum}  {name}\n" for name, checksum in sorted(checksums.items()))
    storage.write_bytes(storage.join(folder, f"{jax.process_index()}{SUFFIX}"), lines.encode())


def find_damage(folder: str, files: Set[str], unlisted_files: Set[str]) -> str | None:
    """What is wrong with the `files` of a state, if anything. The `unlisted_files` are marks, and not checked.

    The processes share the reading, and all get the same answer.
    """
    if isinstance(expected := read_checksums(folder, files, unlisted_files), str):
        return expected
    names = sorted(expected)
    own = names[jax.process_index() :: jax.process_count()]
    # A bucket guards its objects against decay, so there the hash of what was last written tells all.
    sha256 = storage.sha256 if storage.is_local(folder) else storage.hash_once
    found = storage.in_parallel(folder, lambda name: sha256(storage.join(folder, name)), own)
    changed = {name for name, checksum in zip(own, found, strict=True) if checksum != expected[name]}
    flags = in_any_process(*(name in changed for name in names))
    return f"{names[flags.index(True)]} does not match its checksum" if any(flags) else None


def read_checksums(folder: str, files: Set[str], unlisted_files: Set[str]) -> dict[str, str] | str:
    """That of each file, or else why the lists do not fit the files."""
    lists, expected = [name for name in sorted(files) if name.endswith(SUFFIX)], dict[str, str]()
    contents = storage.in_parallel(folder, lambda name: storage.read_bytes(storage.join(folder, name)), lists)
    for name, content in zip(lists, contents, strict=True):
        text = content.decode(errors="replace")
        if _LINE.sub("", text):
            return f"{name} cannot be read"
        expected |= {file: checksum for checksum, file in _LINE.findall(text) if file not in unlisted_files}
    if missing := expected.keys() - files:
        return f"{min(missing)} is missing"
    if unlisted := files - expected.keys() - set(lists) - unlisted_files:
        return f"{min(unlisted)} has no checksum"
    return expected
