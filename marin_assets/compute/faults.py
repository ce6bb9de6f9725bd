"""Telling a fault of the devices, the network or JAX's runtime, which a restart may cure, from a step's own error.

XLA has one exception class for all of them, so this goes by its status codes and its words.
"""

import re
import signal
import traceback
from typing import Literal

Fault = Literal["device", "peer"]

_TRANSIENT = "ABORTED|CANCELLED|DATA_LOSS|DEADLINE_EXCEEDED|UNAVAILABLE"
_STATUS = re.compile(f"(?:({_TRANSIENT})|FAILED_PRECONDITION|INTERNAL|UNKNOWN):")
_LASTING = re.compile(
    r"RESOURCE_EXHAUSTED|out.of.memory|ALLOC_FAILED|bad_alloc|RET_CHECK|Unknown flag|Traceback"
    r"|compil(?!er|ation cache)|ptxas|Mosaic",
    re.IGNORECASE,
)
"""A traceback in the message is that of the user's callback. A TPU that halts speaks of the compiler, too."""
_PEER = re.compile(r"gloo|nccl|coordination.?service|distributed service|barrier|heartbeat|rendezvous", re.IGNORECASE)
_DEVICE = re.compile(r"CUDA_ERROR|CUDA error|_STATUS_EXECUTION_FAILED|\b(ECC|ICI|TPU)\b|(?i:halted|megascale|nvlink)")
_FATAL_LOG = re.compile(r"(?:F\d{4} [\d:.]+ +\d+|[-\d]+ [\d:.]+: F) \S+:\d+\] (.+)")
_ADVICE = re.compile(r" This most likely indicates .* absl::Status:")
_CRASHES = (signal.SIGABRT, signal.SIGBUS, signal.SIGSEGV)


def fault_of(error: BaseException) -> Fault | None:
    """Reading the result of a failed computation raises XLA's message as a `ValueError`."""
    text, is_from_jax = str(error), type(error).__name__ == "JaxRuntimeError"
    status = _STATUS.match(text) if is_from_jax or type(error) is ValueError else None
    is_compiling = any("backend_compile" in frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__))
    if status is None or is_compiling or _LASTING.search(text):
        return None
    if _PEER.search(text):
        return "peer"
    return "device" if _DEVICE.search(text) or (is_from_jax and status[1]) else None


def fatal_message(line: str) -> str:
    """That of a line of output with which XLA aborts its process, or else nothing."""
    return _ADVICE.sub("", match[1]).rstrip(":") if (match := _FATAL_LOG.match(line)) else ""


def fault_of_exit(status: int, last_words: str, *, is_fatal: bool) -> Fault | None:
    """For a worker that computes with JAX, and left no result. XLA exits with 1 after some of its fatal messages."""
    if _LASTING.search(last_words) or not (-status in _CRASHES or (is_fatal and status == 1)):
        return None
    return "peer" if _PEER.search(last_words) else "device"
