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
    """What is wrong with the `files` of a state, if anything. Only the `unlisted_files` may lack a checksum.

    The processes share the reading, and all get the same answer.
    """
    lists, expected = [name for name in sorted(files) if name.endswith(SUFFIX)], dict[str, str]()
    contents = storage.in_parallel(folder, lambda name: storage.read_bytes(storage.join(folder, name)), lists)
    for name, content in zip(lists, contents, strict=True):
        text = content.decode(errors="replace")
        if _LINE.sub("", text):
            return f"{name} cannot be read"
        expected |= {file: checksum for checksum, file in _LINE.findall(text)}
    if missing := expected.keys() - files:
        return f"{min(missing)} is missing"
    if unlisted := files - expected.keys() - set(lists) - unlisted_files:
        return f"{min(unlisted)} has no checksum"
    names = sorted(expected)
    own = names[jax.process_index() :: jax.process_count()]
    found = storage.in_parallel(folder, lambda name: storage.sha256(storage.join(folder, name)), own)
    changed = {name for name, checksum in zip(own, found, strict=True) if checksum != expected[name]}
    flags = in_any_process(*(name in changed for name in names))
    return f"{names[flags.index(True)]} does not match its checksum" if any(flags) else None
