"""Finds a model's files: in the folder NETCARVE_WEIGHTS, in the Hub's cache, or on the Hugging Face Hub."""

import json
import logging
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from netcarve.errors import InputError, short_cause

WEIGHTS = "model.safetensors"
CONFIG = "config.json"
PREPROCESSOR = "preprocessor_config.json"
CARD = "README.md"


class Unreachable(InputError):
    """The Hub gave no answer at all, so it is not worth asking for another model."""


def is_at_hand(source: str) -> bool:
    """Return whether a model's weights can be had without the network."""
    return os.path.isabs(source) or bool(_in_own_folder(source, (WEIGHTS,)) or _cached(source, (WEIGHTS,)))


def _in_own_folder(source: str, names: Sequence[str]) -> Path | None:
    if root := os.environ.get("NETCARVE_WEIGHTS"):
        folder = Path(os.path.expanduser(Path(root, source))).absolute()
        if all((folder / name).is_file() for name in names):
            return folder
    return None


def model_folder(source: str, needed: Sequence[str] = (WEIGHTS,), optional: Sequence[str] = (CONFIG, CARD)) -> Path:
    """Return a folder with the `needed` files of a repository. An absolute path is that folder already.

    The network is used only if a needed file is missing. The `optional` files are then downloaded too.
    """
    if os.path.isabs(source):
        return Path(source)
    if folder := _in_own_folder(source, needed):
        return folder
    try:
        with _quiet_hub():
            return _cached(source, needed) or _download(source, needed, optional)
    except Exception as error:  # of HTTP, the network or the disk
        addresses = " and ".join(f"https://huggingface.co/{source}/resolve/main/{name}" for name in needed)
        has_answer = getattr(error, "response", None) is not None
        raise (InputError if has_answer else Unreachable)(
            f"The weights {source} cannot be fetched: {_cause(error)}. On a machine that reaches the Hub, download "
            f"{addresses}. Put what you get in DIR/{source}/, and set NETCARVE_WEIGHTS=DIR."
        ) from error


def _cached(repository: str, names: Sequence[str]) -> Path | None:
    from huggingface_hub import try_to_load_from_cache  # slow to import

    paths = [try_to_load_from_cache(repository, name) for name in names]
    if all(isinstance(path, str) for path in paths):
        return Path(str(paths[0])).parent
    return None


def _download(repository: str, needed: Sequence[str], optional: Sequence[str]) -> Path:
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url
    from huggingface_hub.errors import HfHubHTTPError

    # A download tries again for a long while if there is no network. This fails at once, and says why.
    get_hf_file_metadata(hf_hub_url(repository, needed[0]), timeout=constants.HF_HUB_ETAG_TIMEOUT)
    # These come first, so that an interruption cannot leave the needed files cached without them.
    for name in optional:
        with suppress(HfHubHTTPError, FileNotFoundError):
            hf_hub_download(repository, name)
    paths = [hf_hub_download(repository, name) for name in needed]
    return Path(paths[0]).parent


def _cause(error: Exception) -> str:
    from huggingface_hub.errors import OfflineModeIsEnabled

    if isinstance(error, OfflineModeIsEnabled):
        return "they are not in the cache, and HF_HUB_OFFLINE is set"
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status in (401, 403, 404):
        return f"the Hub has no such model in safetensors, or does not let you read it (HTTP {status})"
    if status:
        return f"the Hub answered with HTTP {status}"
    return f"the download failed ({type(error).__name__}: {short_cause(error)})"


@contextmanager
def quiet(library: str) -> Iterator[None]:
    """Hide a library's log and warnings. Its advice on tokens and retries is not this run's news."""
    logger = logging.getLogger(library)
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)


@contextmanager
def _quiet_hub() -> Iterator[None]:
    from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

    had_bars = not are_progress_bars_disabled()
    with quiet("huggingface_hub"):
        disable_progress_bars()
        try:
            yield
        finally:
            if had_bars:
                enable_progress_bars()


def read_config(path: Path) -> dict[str, Any]:
    """Return the settings in one of a model's JSON files, or none if it is missing."""
    if not path.is_file():
        return {}
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{path} is not readable JSON ({short_cause(error)}). Download it again.") from error
    if not isinstance(config, dict):
        raise InputError(f"{path} does not hold a model's settings. Download it again.")
    return config


def licence_in(folder: Path) -> str | None:
    """Return the licence that a folder's model card states."""
    try:
        card = (folder / CARD).read_text("utf-8", "replace")
    except OSError:
        return None
    match = re.search(r"^license: *[\"']?([\w.+-]+)", card, re.MULTILINE)
    return match[1] if match else None
