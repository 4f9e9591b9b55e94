"""Unpacks a zip or tar archive into the cache, as plain files that cannot land anywhere else."""

import functools
import os
import re
import shutil
import stat
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

from netcarve.data import cache, stores
from netcarve.data.names import listing
from netcarve.data.read_options import ReadOptions
from netcarve.errors import InputError, NetcarveError, first_line
from netcarve.files import ZIP_DAMAGE, storing
from netcarve.units import format_bytes

MOST_FILES = 5_000_000
MOST_GROWTH, ALWAYS_ALLOWED = 200, 1_000_000_000  # times the archive's size, and bytes
_SUFFIXES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")
_DAMAGE = (*ZIP_DAMAGE, tarfile.TarError)
_UTF8, _ENCRYPTED = 0x800, 0x1


class _Member(NamedTuple):
    name: str
    size: int
    open: Callable[[], IO[bytes] | None] | None  # None for a link or a device
    is_name_guessed: bool = False


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(_SUFFIXES) and path.is_file()


def _zip_members(path: Path, file: IO[bytes]) -> Iterator[_Member]:
    with zipfile.ZipFile(file) as archive:
        _check_size(path, sum(info.file_size for info in archive.infolist()), len(archive.infolist()))
        for info in archive.infolist():
            if info.flag_bits & _ENCRYPTED:
                raise InputError(f"{path} needs a password. Unpack it, and give the folder.")
            name = info.filename
            is_name_guessed = False
            if not info.flag_bits & _UTF8:
                try:  # macOS and Linux write UTF-8 without saying so
                    name = name.encode("cp437").decode()
                except UnicodeError:
                    is_name_guessed = True
            if not name.endswith(("/", "\\")):
                is_link = stat.S_ISLNK(info.external_attr >> 16)
                opener = None if is_link else functools.partial(archive.open, info)
                yield _Member(name, info.file_size, opener, is_name_guessed)


def _tar_members(file: IO[bytes]) -> Iterator[_Member]:
    file.seek(0)
    with tarfile.open(fileobj=file) as archive:
        for entry in archive:
            if entry.islnk():  # tar stores a file once, however many names it has
                with suppress(KeyError):
                    entry.size = archive.getmember(entry.linkname).size
            if entry.isfile() or (entry.islnk() and entry.size):
                yield _Member(entry.name, entry.size, functools.partial(archive.extractfile, entry))
            elif not entry.isdir():
                yield _Member(entry.name, entry.size, None)


def _check_size(path: Path, size: int, count: int) -> None:
    if count > MOST_FILES or size > max(ALWAYS_ALLOWED, MOST_GROWTH * path.stat().st_size):
        raise InputError(
            f"{path} unpacks to at least {format_bytes(size)} in {count:,} files, past the limit of "
            f"{MOST_GROWTH} times its own size or {MOST_FILES:,} files. If you trust it, unpack it yourself."
        )


def _extract(path: Path, target: Path, options: ReadOptions) -> list[str]:
    """Write the archive's plain files below `target`, and return warnings."""
    size = 0
    has_guessed_names = False
    skipped = []
    with path.open("rb") as file:
        members = _zip_members(path, file) if file.read(2) == b"PK" else _tar_members(file)
        for count, member in enumerate(members, 1):
            size += member.size
            has_guessed_names |= member.is_name_guessed
            _check_size(path, size, count)
            parts = [part for part in re.split(r"[/\\]|^[A-Za-z]:(?=[/\\])", member.name) if part not in ("", ".")]
            destination = target.joinpath(*parts)
            if not (parts and member.open) or ".." in parts or target not in destination.parents:
                skipped.append(member.name)
                continue
            cache.require_space(target, member.size)
            destination.parent.mkdir(parents=True, exist_ok=True)
            with member.open() as source, destination.open("wb") as copy:  # type: ignore[union-attr]
                shutil.copyfileobj(source, copy)
            options.progress(f"unpacking {path.name}", file.tell() / path.stat().st_size)
    warnings = [f"Links, and paths that lead out of the archive, are not used: {listing(skipped)}."] if skipped else []
    if has_guessed_names:
        warnings.append(
            "The archive's names are not Unicode. If the classes look wrong, unpack it, and give the folder."
        )
    return warnings


def _stamp(archive: Path, copy: Path) -> str:
    """Return a text that changes when the archive does, or any file of its unpacked copy."""
    files = sorted(os.path.join(folder, name) for folder, _, names in os.walk(copy) for name in names)
    stamps = [(name, cache.stamp(Path(name))) for name in files]
    return ascii((cache.stamp(archive), stores.digest(ascii(stamps).encode())))


def unpack(path: Path, options: ReadOptions) -> tuple[Path, list[str]]:
    """Return the folder of the cache that has the archive's files, and warnings. An archive is unpacked once."""
    with cache.entry("archive", str(path)) as folder:
        target = folder / "files"
        note = folder / "unpacked"  # the stamp, then any warning
        if not (
            note.exists()
            and target.exists()
            and note.read_text(errors="replace").partition("\n")[0] == _stamp(path, target)
        ):
            with storing(folder):
                note.unlink(missing_ok=True)
                shutil.rmtree(target, ignore_errors=True)
                target.mkdir()
            try:
                warnings = _extract(path, target, options)
            except BaseException as error:
                shutil.rmtree(target, ignore_errors=True)
                if isinstance(error, _DAMAGE) and not isinstance(error, NetcarveError):
                    reason = first_line(error).rstrip(":")
                    raise InputError(f"{path} cannot be unpacked ({reason}). Fetch or pack it again.") from error
                raise
            with storing(note):
                note.write_bytes("\n".join([_stamp(path, target), *warnings]).encode("ascii", "backslashreplace"))
        return target, note.read_text(errors="replace").splitlines()[1:]
