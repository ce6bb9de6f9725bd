"""Compiling the kernels for this machine, once, and deciding whether a model uses them."""

import ctypes
import dataclasses
import functools
import hashlib
import os
import shlex
import subprocess
import sys
import tempfile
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
_FLAGS = ("-std=c++17", "-O3", "-ffp-contract=fast", "--param=avoid-fma-max-bits=0", "-fPIC", "-pthread", "-w")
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
    if not runtime.kernels or (library := _load()) is None:
        return "computed by XLA"
    instructions = ctypes.c_char_p.in_dll(library, "marin_instructions").value or b""
    return f"computed by our CPU kernels with {instructions.decode()}"


@functools.cache
def _load() -> ctypes.CDLL | None:
    try:
        library = ctypes.CDLL(str(_compiled(shlex.split(os.environ.get("CXX") or "c++ -march=native"))))
    except (OSError, subprocess.CalledProcessError) as error:
        cause = redacted_start((getattr(error, "stderr", None) or str(error)).strip(), 300)
        print(f"warning: without a C++ compiler that builds our CPU kernels, this is slower: {cause}", file=sys.stderr)
        return None
    for name in _KERNELS:
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(getattr(library, name)), platform="cpu")
    return library


def _compiled(compiler: list[str]) -> Path:
    """The compiler's macros name its version and this CPU's instructions, so machines can share the folder."""

    def run(*arguments: str | Path) -> str:
        command = [*compiler, *_FLAGS, *map(str, arguments)]
        return subprocess.run(command, check=True, capture_output=True, text=True, errors="replace").stdout

    here = Path(__file__).parent
    sources = [path.read_text() for path in sorted(here.iterdir()) if path.suffix in (".h", ".cc")]
    identity = repr(
        [sources, compiler, _FLAGS, jaxlib.__version__, sorted(run("-dM", "-E", "-xc++", os.devnull).splitlines())]
    )
    path = Path(cache_folder("kernels"), hashlib.sha256(identity.encode()).hexdigest()[:32] + ".so")
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            run("-shared", "-I", jax.ffi.include_dir(), here / "library.cc", "-o", Path(folder, path.name))
            Path(folder, path.name).replace(path)
    return path
