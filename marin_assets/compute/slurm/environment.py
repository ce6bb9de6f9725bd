"""What a Slurm job gets of the shell that submits it, and where it leaves Slurm's own output."""

import os
import re

from marin_assets import storage
from marin_assets.lm.devices import cache_folder

_SHARED = re.compile(
    r"PATH|LD_LIBRARY_PATH|PYTHON\w+|VIRTUAL_ENV|CONDA_PREFIX|CUDA_(HOME|PATH)|HOME|USER|LOGNAME|LANG|LC_\w+|TZ"
    r"|SSL_CERT_\w+|\w+_CA_BUNDLE|SBATCH_(ACCOUNT|PARTITION|QOS|RESERVATION)|SLURM_ACCOUNT"
    r"|(XDG_CACHE|XDG_CONFIG)_HOME|(MARIN|JAX|XLA|NCCL|OMP|HF|WANDB|TOKENIZERS)_\w+"
)
_FOR_BUCKETS = re.compile(r"(AWS|GOOGLE|GCSFS|FSSPEC)_\w+|STORAGE_EMULATOR_HOST|NO_GCE_CHECK")


def shared_variables() -> dict[str, str]:
    """Those that find the shared environment and its caches, set up its libraries, or open a bucket."""
    return {
        name: value for name, value in os.environ.items() if _SHARED.fullmatch(name) or _FOR_BUCKETS.fullmatch(name)
    }


def shared_folder(cache: str | None) -> str:
    """A folder that all nodes see: in the store's cache if that is on a disk, or else in the user's."""
    if not cache or not storage.is_local(cache):
        return cache_folder("slurm")
    storage.make_folder(folder := storage.join(cache, "slurm"))
    return folder


def output_options(folder: str, name: str) -> list[str]:
    """Slurm reads `%` in a path as a pattern."""
    return [f"--chdir={folder}", f"--output={os.path.join(folder.replace('%', '%%'), name)}", "--open-mode=append"]
