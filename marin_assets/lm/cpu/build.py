"""Compiling the kernels for this machine, once, and deciding whether a model uses them."""

import ctypes
import dataclasses
import functools
import hashlib
import os
import platform
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jaxlib

from marin_assets.errors import MarinError
from marin_assets.lm.config.models import ModelConfig, TransformerConfig
from marin_assets.lm.devices import cache_folder
from marin_assets.lm.sharding import Runtime
from marin_assets.redaction import redacted_start

_SWITCH = "MARIN_CPU_KERNELS"
_KERNELS = ("marin_matmul", "marin_attention", "marin_attention_gradients", "marin_head")
_FLAGS = ("-std=c++17", "-O2", "-fPIC", "-pthread", "-w", "-ffp-contract=fast", "--param=avoid-fma-max-bits=0")
"""For some CPUs, GCC would leave a lone sum of products unfused, and bits would depend on the size of a tile."""
_NARROWEST, _SMALLEST_HEAD = 256, 1 << 17
"""A narrower model, with fewer weights in its output head, gains less than the seconds of compiling."""


def with_kernels(runtime: Runtime, config: ModelConfig, wanted: bool | None = None, head_size: int = 0) -> Runtime:
    """They serve f32 on one CPU device. `wanted` overrules the environment.

    `head_size` is the number of weights in the output head, for work that takes a loss through it.
    """
    if (switch := os.environ.get(_SWITCH) or "auto") not in ("auto", "on", "off"):
        raise MarinError(f"{_SWITCH} must be auto, on or off, not {switch!r}")
    is_ours = isinstance(config, TransformerConfig)
    if (runtime.platform, runtime.precision, runtime.mesh.size) != ("cpu", "f32", 1) or not (is_ours or head_size):
        return runtime
    if wanted is None:
        is_wide = isinstance(config, TransformerConfig) and config.hidden_dim >= _NARROWEST
        wanted = switch == "on" or (switch == "auto" and (is_wide or head_size >= _SMALLEST_HEAD))
    return dataclasses.replace(runtime, kernels=wanted and _load() is not None)


def describe_arithmetic(runtime: Runtime) -> str:
    """For the log."""
    return f"computed by our CPU kernels with {_load()}" if runtime.kernels else "computed by XLA"


def compiler_command() -> list[str]:
    """`CXX` is often set for other programs. On x86 a compiler uses only the oldest vectors unless it is told more."""
    command = shlex.split(os.environ.get("CXX") or "c++")
    names_instructions = any(word.startswith("-m") for word in command)
    return command if names_instructions or platform.machine() != "x86_64" else [*command, "-march=native"]


@functools.cache
def _load() -> str | None:
    """The name of the vector instructions that the kernels use, or None if there are no kernels."""
    try:
        library = ctypes.CDLL(str(_compiled(compiler_command())))
    except (OSError, subprocess.CalledProcessError) as error:
        cause = redacted_start((getattr(error, "stderr", None) or str(error)).strip(), 300)
        print(f"warning: without a C++ compiler that builds our CPU kernels, this is slower: {cause}", file=sys.stderr)
        return None
    for name in _KERNELS:
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(getattr(library, name)), platform="cpu")
    return ctypes.CFUNCTYPE(ctypes.c_char_p)(("marin_instructions", library))().decode()


def _compiled(compiler: list[str]) -> Path:
    """The compiler's macros name its version and this CPU's instructions, so machines can share the folder."""

    def run(*arguments: str | Path) -> str:
        command = [*compiler, *_FLAGS, *map(str, arguments)]
        return subprocess.run(command, check=True, capture_output=True, text=True, errors="replace").stdout

    def compile_one(source: Path) -> Path:
        # The bindings to XLA do no work of their own, and optimizing them would take longest.
        options = ("-O0", "-I", jax.ffi.include_dir()) if source.name == "library.cc" else ()
        run(*options, "-c", source, "-o", result := Path(folder, source.stem + ".o"))
        return result

    files = [path for path in sorted(Path(__file__).parent.iterdir()) if path.suffix in (".h", ".cc")]
    macros = sorted(run("-dM", "-E", "-xc++", os.devnull).splitlines())
    identity = repr([[file.read_text() for file in files], compiler, _FLAGS, jaxlib.__version__, macros])
    path = Path(cache_folder("kernels"), hashlib.sha256(identity.encode()).hexdigest()[:32] + ".so")
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=path.parent) as folder, ThreadPoolExecutor() as pool:
            objects = pool.map(compile_one, [file for file in files if file.suffix == ".cc"])
            run("-shared", *objects, "-o", Path(folder, path.name))
            Path(folder, path.name).replace(path)
    return path
