"""JAX's compilation cache in a bucket, for workers whose disks go away with them.

JAX takes a URL too, but then asks the bucket about every small operation, waits out an outage each time, never replaces
a damaged entry, and hands the URL to XLA's GPU autotuner as a folder. So it gets this object instead. As with any cache
of JAX's, every process reads and only the first writes.
"""

import hashlib
import os
import platform
import re
import sys
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from marin_assets import storage

Value = TypeVar("Value")
_CHECKSUM_BYTES = 32


class BucketCache:
    """Each entry is a file that starts with the SHA-256 of the rest."""

    def __init__(self, folder: str) -> None:
        self._path, self._is_down = folder, False

    @cached_property
    def _keys(self) -> set[str]:
        """Listed once, so that a miss costs no request."""
        return set(self._request(lambda: storage.children(self._path)) or ())

    def get(self, key: str) -> bytes | None:
        if key not in self._keys:
            return None
        content = self._request(lambda: storage.read_bytes(storage.join(self._path, key))) or b""
        checksum, value = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
        return value if hashlib.sha256(value).digest() == checksum else None

    def put(self, key: str, value: bytes) -> None:
        content = hashlib.sha256(value).digest() + value
        self._request(lambda: storage.write_bytes(storage.join(self._path, key), content))

    def _request(self, request: Callable[[], Value]) -> Value | None:
        try:
            return None if self._is_down else request()
        except FileNotFoundError:
            return None
        except OSError as error:
            self._is_down = True
            print(f"warning: going on without the compilation cache: {error}", file=sys.stderr)
            return None


def _processor() -> str:
    """Code that XLA compiled for one kind of CPU may crash another, or round differently from that one's own."""
    description = Path("/proc/cpuinfo").read_text() if os.path.exists("/proc/cpuinfo") else ""
    features = re.findall(r"^(?:model name|flags|CPU part|Features)\s*:.*", description, re.MULTILINE)
    return storage.hash_json([platform.machine(), sorted(set(features))])[:16]


def cache_compilations_in(folder: str, kind: str) -> None:
    """For devices of that kind. Call it before anything is compiled. The user's own JAX settings win."""
    import jax
    from jax._src import compilation_cache

    settings = jax.config.values
    is_off = not settings["jax_enable_compilation_cache"] or settings["jax_compilation_cache_max_size"] == 0
    if is_off or "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    if "JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES" not in os.environ:
        # Their folder on this machine's disk would be part of every key.
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    cache = BucketCache(storage.join(folder, f"cpu-{_processor()}" if kind == "cpu" else kind))
    # JAX has no public way to take a cache. Should it rename this, it goes back to the one on the disk.
    compilation_cache._cache = cache  # type: ignore[assignment]
