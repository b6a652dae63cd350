"""Maps a function over many files in worker processes. Parsing holds the GIL."""

import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

CHUNK_SIZE = 50  # items for each task of a worker
MIN_PARALLEL_ITEMS = 500  # fewer items take less time than starting the workers


def map_in_workers(
    function: Callable[[Item], Result], items: Sequence[Item], workers: int
) -> Iterator[Result]:
    """Return `map(function, items)`, computed by `workers` processes.

    The processes are forked before this returns, and so before any progress bar's thread starts.
    """
    if workers < 2 or len(items) < MIN_PARALLEL_ITEMS:
        return map(function, items)
    # Ctrl-C is handled by the parent process alone, which cancels the remaining tasks.
    pool = ProcessPoolExecutor(
        workers, initializer=signal.signal, initargs=(signal.SIGINT, signal.SIG_IGN)
    )
    results = pool.map(function, items, chunksize=CHUNK_SIZE)
    pool.shutdown(wait=False)
    return results
