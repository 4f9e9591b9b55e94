"""Unpacks a zip or tar archive into the cache, as plain files that cannot land anywhere else."""

import lzma
import re
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

from netcarve.data import cache
from netcarve.data.names import listing
from netcarve.data.read_options import ReadOptions
from netcarve.errors import InputError
from netcarve.files import storing
from netcarve.units import format_bytes

MOST_FILES = 5_000_000
MOST_GROWTH, ALWAYS_ALLOWED = 200, 1_000_000_000  # times the archive's size, and bytes
_SUFFIXES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")
_DAMAGE = (OSError, EOFError, zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, NotImplementedError)
_UTF8, _ENCRYPTED = 0x800, 0x1


class _Member(NamedTuple):
    name: str
    size: int
    open: Callable[[], IO[bytes] | None] | None  # None for a link or a device


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(_SUFFIXES) and path.is_file()


def _members(path: Path, file: IO[bytes]) -> Iterator[_Member]:
    if file.read(2) == b"PK":
        with zipfile.ZipFile(file) as zipped:
            _require_modest(path, sum(info.file_size for info in zipped.infolist()), len(zipped.infolist()))
            for info in zipped.infolist():
                if info.flag_bits & _ENCRYPTED:
                    raise InputError(f"{path} needs a password. Unpack it, and give the folder.")
                name, is_link = info.filename, stat.S_ISLNK(info.external_attr >> 16)
                with suppress(UnicodeError):  # macOS and Linux write UTF-8 without saying so
                    name = name if info.flag_bits & _UTF8 else name.encode("cp437").decode()
                if not name.endswith(("/", "\\")):
                    yield _Member(name, info.file_size, None if is_link else lambda i=info: zipped.open(i))  # type: ignore[misc]
        return
    file.seek(0)
    with tarfile.open(fileobj=file) as tarred:
        for entry in tarred:
            if entry.islnk():  # tar stores a file once, however many names it has
                with suppress(KeyError):
                    entry.size = tarred.getmember(entry.linkname).size
            if not entry.isdir():
                opener = (
                    (lambda e=entry: tarred.extractfile(e))
                    if entry.isfile() or (entry.islnk() and entry.size)
                    else None
                )
                yield _Member(entry.name, entry.size, opener)


def _require_modest(path: Path, size: int, count: int) -> None:
    if count > MOST_FILES or size > max(ALWAYS_ALLOWED, MOST_GROWTH * path.stat().st_size):
        raise InputError(
            f"{path} unpacks to at least {format_bytes(size)} in {count:,} files, past the limit of "
            f"{MOST_GROWTH} times its own size or {MOST_FILES:,} files. If you trust it, unpack it yourself."
        )


def _unpack(path: Path, target: Path, wanted: ReadOptions) -> list[str]:
    """Gives the names that it passed over."""
    size, passed_over = 0, []
    with path.open("rb") as file:
        for count, member in enumerate(_members(path, file), 1):
            _require_modest(path, size := size + member.size, count)
            parts = [part for part in re.split(r"[/\\]|^[A-Za-z]:(?=[/\\])", member.name) if part not in ("", ".")]
            place = target.joinpath(*parts)
            if not (parts and member.open) or ".." in parts or target not in place.parents:
                passed_over.append(member.name)
                continue
            cache.require_space(target, member.size)
            place.parent.mkdir(parents=True, exist_ok=True)
            with member.open() as source, place.open("wb") as copy:  # type: ignore[union-attr]
                shutil.copyfileobj(source, copy)
            wanted.progress(f"unpacking {path.name}", file.tell() / path.stat().st_size)
    return passed_over


def unpacked(path: Path, wanted: ReadOptions) -> tuple[Path, list[str]]:
    """The folder that has the archive's files, and warnings."""
    with cache.entry("archive", str(path)) as folder:
        target, note, stamp = folder / "files", folder / "unpacked", ascii(cache.stamp(path))
        if not (note.exists() and target.exists() and note.read_text().partition("\n")[0] == stamp):
            with storing(folder):
                note.unlink(missing_ok=True)
                shutil.rmtree(target, ignore_errors=True)
                target.mkdir()
            try:
                left = _unpack(path, target, wanted)
            except BaseException as error:
                shutil.rmtree(target, ignore_errors=True)
                if isinstance(error, _DAMAGE) and type(error).__module__ != InputError.__module__:
                    reason = str(error).partition("\n")[0].rstrip(":")
                    raise InputError(f"{path} cannot be unpacked ({reason}). Fetch or pack it again.") from error
                raise
            warning = f"Links, and paths that lead out of the archive, are not used: {listing(left)}." * bool(left)
            with storing(note):
                note.write_bytes(f"{stamp}\n{warning}".encode("ascii", "backslashreplace"))
        return target, note.read_text().splitlines()[1:]
