"""Lists what a folder holds, without hidden files, the system's own files and netcarve's run folders."""

import os
from collections.abc import Iterator, Set
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from netcarve.data import pictures
from netcarve.data.pictures import Item
from netcarve.errors import InputError

_IGNORED = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "__pycache__", "$recycle.bin"}


@dataclass(frozen=True)
class Folder:
    """A folder with all that lies below it.

    Attributes:
        pictures: Those in it and in its subfolders, in the order of their paths.
        other_files: Those directly in it that are not pictures.
    """

    path: Path
    pictures: list[str]
    other_files: list[Path]
    children: list["Folder"]

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def filled(self) -> list["Folder"]:
        """The subfolders that have pictures."""
        return [child for child in self.children if child.pictures]

    @property
    def loose_count(self) -> int:
        """The number of pictures that lie directly in it."""
        return len(self.pictures) - sum(len(child.pictures) for child in self.children)

    def walk(self) -> Iterator["Folder"]:
        """Yield this folder and all below it."""
        yield self
        for child in self.children:
            yield from child.walk()

    def without(self, unwanted: Set[str]) -> "Folder":
        """Return the folder as if it lacked these pictures."""
        kept = [path for path in self.pictures if path not in unwanted]
        return Folder(self.path, kept, self.other_files, [child.without(unwanted) for child in self.children])


def scan(path: Path, ancestors: tuple[Path, ...] = ()) -> Folder:
    """List all below a folder. A picture without a picture's suffix is known by its content."""
    folder = Folder(path, [], [], [])
    real = path.resolve()
    if real in ancestors:  # a link back to a parent
        return folder
    for entry in _entries(path):
        if _is_subfolder(entry):
            folder.children.append(scan(Path(entry), (*ancestors, real)))
            folder.pictures.extend(folder.children[-1].pictures)
        elif _is_picture(entry):
            folder.pictures.append(entry.path)
        elif os.path.isfile(entry):
            folder.other_files.append(Path(entry))
    return folder


def picture_files(folder: Path) -> list[str]:
    """List every picture below a folder."""
    return scan(folder).pictures


def non_pictures(folder: Path) -> list[Path]:
    """List the files and folders directly in a folder that have no picture's suffix."""
    return [Path(entry) for entry in _entries(folder) if not pictures.has_suffix(entry.name)]


def subfolders(folder: Path) -> list[Path]:
    return [Path(entry) for entry in _entries(folder) if _is_subfolder(entry)]


def _entries(folder: Path) -> list[os.DirEntry]:
    try:
        with os.scandir(folder) as entries:
            visible = [entry for entry in entries if not entry.name.startswith((".", "~$"))]
    except OSError as error:
        raise InputError(f"Cannot list {folder}: {error.strerror}. Check its permissions.") from error
    return sorted((entry for entry in visible if entry.name.lower() not in _IGNORED), key=lambda entry: entry.name)


def _is_subfolder(entry: os.DirEntry) -> bool:
    # A run folder, or a folder of them, is never a class: it appears when the data is given as ".".
    is_folder = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
    return is_folder and not _holds_runs(Path(entry))


def _holds_runs(folder: Path) -> bool:
    return os.path.exists(folder / "events.jsonl") or (folder.name == "runs" and any(folder.glob("*/events.jsonl")))


def _is_picture(entry: os.DirEntry) -> bool:
    is_plain_file = entry.is_file(follow_symlinks=False) or os.path.isfile(entry)
    if not is_plain_file and os.path.exists(entry):  # a pipe would never end
        return False
    with suppress(InputError):
        return pictures.has_suffix(entry.name) or bool(pictures.peek(Item(entry.path, "")))
    return False
