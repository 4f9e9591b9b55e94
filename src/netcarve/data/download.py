"""Downloads a file with a known checksum. What has arrived is kept, so that another attempt goes on from there."""

import hashlib
import http.client
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from http import HTTPStatus
from pathlib import Path

from netcarve.data.read_options import Progress
from netcarve.errors import InputError
from netcarve.files import PARTIAL, storing

_TIMEOUT_SECONDS, _MAX_BYTES = 30, 1_000_000_000
_MOST_ATTEMPTS = 20  # at one address, each of which must bring more of the file


def is_intact(path: Path, checksum: str) -> bool:
    """Return whether a file has this MD5 sum."""
    try:
        with path.open("rb") as file:
            digest = hashlib.md5(usedforsecurity=False)
            while block := file.read(1 << 20):
                digest.update(block)
    except OSError:
        return False
    return digest.hexdigest() == checksum


def download(urls: Sequence[str], path: Path, checksum: str, progress: Progress) -> None:
    """Try the addresses in turn. If none gives the file, raise an `InputError` with the first one's fault."""
    partial = path.with_name(path.name + PARTIAL)
    faults = []
    for url in urls:
        for _ in range(_MOST_ATTEMPTS):
            before = _size(partial)
            fault = _append(url, partial, lambda share: progress(f"downloading {path.name}", share))
            if is_intact(partial, checksum):
                with storing(path):
                    partial.replace(path)
                return
            if fault is None:  # all has arrived
                partial.unlink(missing_ok=True)
                if before == 0:
                    break
            elif _size(partial) <= before:
                break
        faults.append(f"{url} cannot be downloaded ({fault})." if fault else f"{url} arrived with the wrong checksum.")
    raise InputError(faults[0])


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _append(url: str, partial: Path, report: Callable[[float], None]) -> str | None:
    """Add what the server has beyond the end of `partial`. Return what cut that short, or None."""
    start = _size(partial)
    with storing(partial), partial.open("ab") as file:
        blocks = _blocks(url, start)
        while True:
            try:
                place, block, total = next(blocks)
            except StopIteration:
                return None
            except (OSError, ValueError, http.client.HTTPException) as error:
                return str(getattr(error, "reason", error))
            file.truncate(place)  # a server that does not resume starts again
            file.write(block)
            file.flush()
            report((place + len(block)) / total if total else 0)


def _blocks(url: str, start: int) -> Iterator[tuple[int, bytes, int]]:
    """Yield each block with its place in the file, and the file's size, which is 0 if unknown."""
    request = urllib.request.Request(url, headers={"Range": f"bytes={start}-"} if start else {})
    try:
        response = urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS)
    except urllib.error.HTTPError as error:
        if error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return
        raise
    with response:
        place = start if response.status == HTTPStatus.PARTIAL_CONTENT else 0
        length = int(response.headers.get("Content-Length") or 0)
        total = place + length if length else 0
        while place < _MAX_BYTES and (block := response.read1(1 << 16)):
            yield place, block, total
            place += len(block)
    if place < min(total, _MAX_BYTES):
        raise ConnectionError("the connection broke")
