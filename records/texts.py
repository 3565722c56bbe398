"""Reports' texts, kept on disk and read a piece at a time, so that none needs to fit in memory."""

import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import SpooledTemporaryFile, gettempdir

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray

from ..study.errors import EpsiloError
from .masking import normalise_texts

_TEXTS_AT_ONCE = 1024
_IN_MEMORY = 2**24  # bytes


class Spool:
    """A file of texts that has no name, and so is gone when the process ends, however it ends."""

    def __init__(self, folder: str | Path | None = None) -> None:
        self.folder, self._lock = str(folder or gettempdir()), threading.Lock()
        self._file = SpooledTemporaryFile(_IN_MEMORY, dir=self.folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append(self, texts: pl.Series) -> NDArray[np.int64]:
        """Return [texts, 2]: the byte at which each text starts, and the one after its last."""
        content, bounds = encode_texts(texts)
        with self._lock:
            bounds = bounds + self._file.seek(0, 2)
            try:
                self._file.write(content)
                self._file.flush()
            except OSError as error:
                raise EpsiloError(
                    f"{self.folder}: Cannot keep the texts here while they are in use: "
                    f"{error.strerror}. Free as much space as they take."
                ) from None
        return np.stack([bounds[:-1], bounds[1:]], axis=1)

    def read(self, spans: NDArray[np.int64]) -> pl.Series:
        if not len(spans):
            return pl.Series(dtype=pl.String)
        starts, ends = spans.T
        apart = starts[1:] != ends[:-1]  # neighbours are read in one go
        runs = zip(starts[np.r_[True, apart]], ends[np.r_[apart, True]], strict=True)
        content = bytearray()
        with self._lock:
            for start, end in runs:
                self._file.seek(start)
                content += self._file.read(end - start)
        buffers = pa.py_buffer(np.r_[0, np.cumsum(ends - starts)]), pa.py_buffer(content)
        return pl.Series(pa.LargeStringArray.from_buffers(len(spans), *buffers))


@dataclass(frozen=True)
class SpooledTexts:
    """Texts in a spool. Its methods do what those of a Polars series do."""

    spool: Spool
    spans: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.spans)

    def __iter__(self) -> Iterator[str]:
        for first in range(0, len(self), _TEXTS_AT_ONCE):
            yield from self.slice(first, _TEXTS_AT_ONCE)

    def gather(self, records: NDArray[np.int64]) -> SpooledTexts:
        return SpooledTexts(self.spool, self.spans[records])

    def slice(self, first: int, length: int) -> pl.Series:
        return self.spool.read(self.spans[first : first + length])

    def to_list(self) -> list[str]:
        return list(self)

    def __reduce__(self) -> tuple[object, ...]:
        """Another process cannot open the spool, so it gets the texts packed, and spools them."""
        firsts = range(0, len(self), _TEXTS_AT_ONCE)
        pieces = (self.slice(first, _TEXTS_AT_ONCE).to_frame() for first in firsts)
        packed = [piece.write_ipc(None, compression="zstd").getvalue() for piece in pieces]
        return _unpack, (packed, self.spool.folder)


def _unpack(packed: list[bytes], folder: str) -> SpooledTexts:
    spool = Spool(folder)
    spans = [spool.append(pl.read_ipc(piece).to_series()) for piece in packed]
    return SpooledTexts(spool, np.concatenate([np.empty((0, 2), np.int64), *spans]))


Texts = pl.Series | SpooledTexts


def split_texts(texts: Texts) -> Iterator[pl.Series]:
    """Yield normalised texts, a piece at a time. Training and prediction both read through this."""
    for first in range(0, len(texts), _TEXTS_AT_ONCE):
        yield normalise_texts(texts.slice(first, _TEXTS_AT_ONCE))


def encode_texts(texts: pl.Series) -> tuple[memoryview, NDArray[np.int64]]:
    """Return the texts end to end in UTF-8. Text `i` lies between bounds `i` and `i + 1`."""
    array = texts.to_arrow(compat_level=pl.CompatLevel.oldest())
    _, offsets, content = array.buffers()
    bounds = np.frombuffer(offsets, np.int64)[array.offset :][: len(array) + 1]
    return memoryview(content)[bounds[0] : bounds[-1]], bounds - bounds[0]
