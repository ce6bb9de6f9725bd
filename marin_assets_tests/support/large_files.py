"""A step that writes large files through `storage`, as the built-in ones do."""

import hashlib
from dataclasses import dataclass

from marin_assets import storage
from marin_assets.artifacts.graph.handle import make_handle
from marin_assets.artifacts.graph.recipe import Recipe

SIZE = 1 << 18
HOOKS = []
"""Each attempt takes the first, and calls it with its job once its files are written."""


def content(seed, name):
    return hashlib.sha256(f"{seed} {name}".encode()).digest() * (SIZE // 32)


@dataclass(frozen=True, kw_only=True)
class LargeFiles(Recipe):
    """Writes what is missing of a file for the artifact, a temporary one that stays, a scratch file and a manifest."""

    kind = "large"
    costly_files = "state/"
    scratch_folder = "scratch"

    seed: int = 0

    def describe(self):
        return "Large files."

    def build(self, job):
        for name in ("data.bin", "state/1.bin", "scratch/a.bin"):
            if not storage.exists(path := storage.join(job.output, name)):
                storage.write_bytes(path, content(self.seed, name), is_temporary=name.startswith("state/"))
        assert storage.read_bytes(storage.join(job.output, "scratch/a.bin"), 0, 32) == content(self.seed, name)[:32]
        storage.write_json(storage.join(job.output, "manifest.json"), self.seed)
        if HOOKS:
            HOOKS.pop(0)(job)
        return {}


def large_files(version, seed=0):
    return make_handle("large", version, LargeFiles(seed=seed), None)
