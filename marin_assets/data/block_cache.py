"""Keeping the blocks of a span in memory, so that one request serves all the pieces of a block."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np


@dataclass
class _Block:
    lock: threading.Lock = field(default_factory=threading.Lock)
    windows: np.ndarray | None = None


class BlockCache:
    """The `capacity` blocks that were last asked for. Threads that want the same block share one read."""

    def __init__(self, read: Callable[[int], np.ndarray], capacity: int) -> None:
        self._read, self._capacity = read, capacity
        self._blocks, self._lock = OrderedDict[int, _Block](), threading.Lock()

    def __getitem__(self, number: int) -> np.ndarray:
        with self._lock:
            block = self._blocks.setdefault(number, _Block())
            self._blocks.move_to_end(number)
            if len(self._blocks) > self._capacity:
                self._blocks.popitem(last=False)
        with block.lock:
            if block.windows is None:
                block.windows = self._read(number)
            return block.windows
