"""Files for a browser to save."""

import re
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from urllib.parse import quote

from starlette.responses import Response, StreamingResponse

_PIECE = 2**20


def attachment(name: str, pieces: Iterable[bytes]) -> Response:
    plain = re.sub(r"[^A-Za-z0-9._-]", "_", name)
    disposition = f"attachment; filename=\"{plain}\"; filename*=UTF-8''{quote(name, safe='')}"
    headers = {"Content-Disposition": disposition}
    return StreamingResponse(pieces, headers=headers, media_type="application/octet-stream")


def zip_folder(folder: Path, name: str) -> Iterator[bytes]:
    """Yield an archive of the folder, as `name`, in pieces: a model may have a gigabyte."""
    spout = _Spout()
    with zipfile.ZipFile(spout, "w") as archive:
        for path in sorted(filter(Path.is_file, folder.rglob("*"))):
            about = zipfile.ZipInfo.from_file(path, name / path.relative_to(folder))
            with path.open("rb") as file, archive.open(about, "w") as member:
                while piece := file.read(_PIECE):
                    member.write(piece)
                    yield spout.drain()
    yield spout.drain()


class _Spout:
    def __init__(self) -> None:
        self._held: list[bytes] = []

    def write(self, piece: bytes, /) -> int:
        self._held.append(piece)
        return len(piece)

    def drain(self) -> bytes:
        held, self._held = self._held, []
        return b"".join(held)

    def flush(self) -> None:
        pass

    close = flush
