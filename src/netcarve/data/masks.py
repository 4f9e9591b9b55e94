"""Finds segmentation masks among pictures: nearly flat files that share their names with richer ones."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from netcarve.data import pictures
from netcarve.data.pictures import Item
from netcarve.errors import InputError

_MASK_WORDS = r"masks?|gt|ground[ _-]?truths?|seg|segs|segmentations?|labels?|annotations?|trimaps?|anno"
_MASK_FOLDER = re.compile(rf"(?<![^\W_])(?:{_MASK_WORDS})(?![^\W_])")
_PICTURE_FOLDER = re.compile(r"(?<![^\W_])(?:images?|imgs?|jpegimages|originals?)(?![^\W_])")
_AFFIX = re.compile(rf"[ _.-](?:{_MASK_WORDS})(?:[ _-]\d)?$|^(?:{_MASK_WORDS})[ _.-]")
_PICTURE_AFFIX = re.compile(r"[ _.-](?:image|img|raw|rgb|orig|original|input)$|^(?:image|img)[ _.-]")
_SAMPLED = 8  # files of each kind
_SIDE = 128
_FLAT_SHARE = 0.9  # of a mask's pixels have one of its commonest few values
_FEW_VALUES = 4
Kind = tuple[bool, bool, str]  # whether a file's folder or its name speaks of masks, and its suffix


def find_masks(paths: Sequence[str]) -> list[str]:
    """Return the masks. Files of one kind, such as every PNG with a JPEG of the same name, are judged together."""
    folders: dict[str, tuple[str, bool]] = {}
    namesakes: dict[tuple[str, str], list[tuple[Kind, str]]] = {}
    for path in paths:
        folder, name = os.path.split(path)
        stem, suffix = os.path.splitext(name.lower())
        if folder not in folders:
            folders[folder] = _common_place(folder)
        place, is_in_mask_folder = folders[folder]
        bare_stem = _AFFIX.sub("", stem)
        kind = (is_in_mask_folder, bare_stem != stem, suffix)
        namesakes.setdefault((place, _PICTURE_AFFIX.sub("", bare_stem)), []).append((kind, path))

    pairs = [files for files in namesakes.values() if len({kind for kind, _ in files}) > 1]
    by_kind: dict[Kind, list[str]] = {}
    for files in pairs:
        for kind, path in files:
            by_kind.setdefault(kind, []).append(path)
    flat_kinds = {kind for kind, files in by_kind.items() if _are_flat(files)}
    masks = []
    for files in pairs:
        # Of two flat files, such as a drawing and its mask, only one that is called a mask can be told to be one.
        has_rich_picture = any(kind not in flat_kinds for kind, _ in files)
        has_plain_name = any(not _is_called_mask(kind) for kind, _ in files)
        for kind, path in files:
            if kind in flat_kinds and (has_rich_picture or (has_plain_name and _is_called_mask(kind))):
                masks.append(path)
    return masks


def _is_called_mask(kind: Kind) -> bool:
    is_in_mask_folder, has_affix, _ = kind
    return is_in_mask_folder or has_affix


def _common_place(folder: str) -> tuple[str, bool]:
    """Return what a/images/b, a/masks/b and a/b_masks have in common, and whether the folder is one of masks."""
    parts = folder.lower().split(os.sep)
    rests = (_PICTURE_FOLDER.sub("", _MASK_FOLDER.sub("", part)).strip(" _.-") for part in parts)
    return os.sep.join(filter(None, rests)), any(map(_MASK_FOLDER.search, parts[-2:]))


def _are_flat(paths: list[str]) -> bool:
    shares = []
    for path in paths[:: max(1, len(paths) // _SAMPLED)]:
        with suppress(InputError):
            counts = np.bincount(pictures.read(Item(path, ""), (1, _SIDE, _SIDE)).ravel())
            shares.append(np.sort(counts)[-_FEW_VALUES:].sum() / _SIDE**2)
    return bool(shares) and bool(np.median(shares) > _FLAT_SHARE)
