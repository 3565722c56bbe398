"""Works on several pieces at once. NumPy and Polars let other threads run meanwhile."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import polars as pl

_MOST_THREADS = 4


def map_ahead[T, R](work: Callable[[T], R], pieces: Iterable[T]) -> Iterator[R]:
    """Like `map`. An executor's own would take every piece into memory before it began."""
    threads = min(_MOST_THREADS, pl.thread_pool_size())
    begun: deque[Future[R]] = deque()
    with ThreadPoolExecutor(threads) as executor:
        for piece in pieces:
            begun.append(executor.submit(work, piece))
            if len(begun) > threads:
                yield begun.popleft().result()
        while begun:
            yield begun.popleft().result()
