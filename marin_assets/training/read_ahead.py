"""Reading batches long before their steps, so that a bucket's latency never reaches the chips.

They wait in the host's memory. A batch goes to the devices only when the loop asks for it.
"""

import collections
import functools
import math
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import jax

from marin_assets.lm.sharding import Runtime
from marin_assets.storage.daemon_pool import DaemonPool
from marin_assets.training.objective import Objective

MOST_BATCHES, MOST_BYTES = 32, 512 << 20
"""Of those that are read or being read, and not yet taken. One batch is read ahead however large it is."""
READERS = 8


class ReadAhead(Iterator[Any]):
    """The placed data of step `number + 1`, for each of `numbers`. Reading begins at once, and `close` abandons it.

    A batch that could not be read raises its error when its turn comes.
    """

    def __init__(
        self, objective: Objective, runtime: Runtime, rows_of_step: Callable[[int], int], numbers: range
    ) -> None:
        self._objective, self._runtime, self._rows_of_step, self._unread = objective, runtime, rows_of_step, numbers
        shapes = jax.tree.leaves(objective.row_shapes())
        self._row_bytes = sum(math.prod(shape.shape) * shape.dtype.itemsize for shape in shapes)
        self._own_rows = functools.cache(runtime.own_rows)
        self._pool, self._ahead = DaemonPool(READERS), collections.deque[tuple[int, Future[Any]]]()
        self._read_more()

    def __next__(self) -> Any:
        if not self._ahead:
            raise StopIteration
        count, reading = self._ahead.popleft()
        placed = self._runtime.place_rows(count, lambda rows: reading.result())
        self._read_more()
        return placed

    def close(self) -> None:
        self._pool.close()
        self._ahead.clear()

    def _read_more(self) -> None:
        rows_ahead = sum(len(self._own_rows(count)) for count, _ in self._ahead)
        while self._unread and len(self._ahead) < MOST_BATCHES:
            number = self._unread[0]
            rows = self._own_rows(count := self._rows_of_step(number))
            rows_ahead += len(rows)
            if self._ahead and rows_ahead * self._row_bytes > MOST_BYTES:
                return
            self._ahead.append((count, self._pool.submit(self._objective.read, number, rows)))
            self._unread = self._unread[1:]
