"""Running one function over a stream on several cores."""

import contextlib
import multiprocessing
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from typing import Any

from marin_assets.data.tasks import in_order
from marin_assets.errors import MarinError

_installed: list[Callable[[Any], Any]] = []


def _call(item: Any) -> Any:
    return _installed[0](item)


@contextlib.contextmanager
def mapper(function: Callable[[Any], Any], processes: int | None) -> Iterator[Callable[[Iterable[Any]], Iterator[Any]]]:
    """Yields an ordered `map` of `function`.

    The processes are forked, so they share what the function has loaded, and it need not be picklable. None runs it in
    this process, which must then never fork: a native library's threads, once started here, would be missing there.
    """
    if processes is None:
        yield partial(map, function)
        return
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("fork"), _installed.append, (function,))
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            pool.submit(int).result()
        yield lambda items: in_order(pool, _call, items, ahead=3 * processes)
    except BrokenProcessPool as error:
        raise MarinError("one of its processes died, perhaps because the machine ran out of memory") from error
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
