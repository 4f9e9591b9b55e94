"""Loads hf:NAME, an image classifier of the transformers library. No code from its repository is ever run."""

import copy
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from netcarve.errors import InputError, NetcarveError, short_cause
from netcarve.models.pretrained import hub
from netcarve.models.pretrained.base import NO_LICENCE, Pretrained, class_names, digest_of, fixed_seed, per_channel
from netcarve.models.pretrained.sources import TRANSFORMERS
from netcarve.models.pretrained.state_dicts import Mismatch, Tensors, mismatch_error, read_weights, without_prefix


class Classifier(nn.Module):
    """Calls a transformers model with a batch of pictures of any size that it allows, and returns its logits."""

    def __init__(self, network: nn.Module, size: tuple[int, int] | None, takes_bgr: bool) -> None:
        super().__init__()
        self.network = network
        self.size = size
        self.takes_bgr = takes_bgr
        self.can_interpolate = "interpolate_pos_encoding" in inspect.signature(network.forward).parameters

    def forward(self, x: Tensor) -> Tensor:
        if self.takes_bgr:
            x = x.flip(1)
        if self.can_interpolate and tuple(x.shape[2:]) != self.size:
            return self.network(pixel_values=x, interpolate_pos_encoding=True, return_dict=True).logits
        return self.network(pixel_values=x, return_dict=True).logits


def load_from_transformers(source: str, weights: str | None) -> Pretrained:
    """Load a classifier from a repository or a folder. With `weights`, only its settings come from there."""
    transformers = _import_transformers(source)
    tensors = read_weights(weights) if weights else None
    needed = [hub.CONFIG] if weights else [hub.WEIGHTS, hub.CONFIG]
    folder = hub.model_folder(source.removeprefix(TRANSFORMERS), needed, [hub.PREPROCESSOR, hub.CARD])
    if not (folder / hub.CONFIG).is_file():
        raise InputError(f"{folder} has no {hub.CONFIG}. Give a folder that `save_pretrained` wrote.")
    try:
        with _quiet(transformers), fixed_seed():
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            if tensors:
                network, mismatch = _with_tensors(transformers, config, tensors)
            else:
                network, mismatch = _with_own_weights(transformers, config, folder)
    except (NetcarveError, MemoryError):
        raise
    except Exception as error:
        raise InputError(
            f"{source} cannot be loaded ({short_cause(error)}). Give an image classifier with safetensors weights, "
            "of an architecture that transformers has itself: a repository's own code is never run."
        ) from error
    if mismatch:
        raise mismatch_error(weights or f"in {folder}", source, mismatch)

    config = network.config
    preprocessor = hub.read_config(folder / hub.PREPROCESSOR)
    channels = getattr(config, "num_channels", 3)
    built_size = _as_size(getattr(config, "image_size", None))
    mean, std = _normalisation(preprocessor, channels)
    takes_bgr = preprocessor.get("do_flip_channel_order", preprocessor.get("do_flip_channels", False))
    labels = [config.id2label.get(index, f"LABEL_{index}") for index in range(config.num_labels)]
    licence = None if weights else hub.licence_in(folder)
    # transformers leaves the tensors mapped from their file, which may be overwritten while the run goes on.
    network = copy.deepcopy(network).float()
    return Pretrained(
        source=source,
        module=Classifier(network, built_size, takes_bgr).eval(),
        channels=channels,
        size=_processed_size(preprocessor) or built_size,
        mean=mean,
        std=std,
        classes=class_names(labels, config.num_labels),
        licence=licence or NO_LICENCE,
        digest=digest_of(network),
        is_stock=not weights,
    )


def _import_transformers(source: str) -> Any:
    try:
        import transformers
    except ImportError as error:
        raise InputError(
            f"{source} needs the `transformers` extra ({short_cause(error)}). Install it with "
            "`pip install transformers`."
        ) from error
    return transformers


@contextmanager
def _quiet(transformers: Any) -> Iterator[None]:
    had_bars = transformers.logging.is_progress_bar_enabled()
    with hub.quiet("transformers"):
        transformers.logging.disable_progress_bar()
        try:
            yield
        finally:
            if had_bars:
                transformers.logging.enable_progress_bar()


def _load(model_class: Any, folder: Path | None, **options: Any) -> tuple[nn.Module, Mismatch]:
    """Load through transformers, which knows the names that its tensors had in earlier versions."""
    network, report = model_class.from_pretrained(
        folder,
        dtype=torch.float32,
        use_kernels=False,  # or it may put code from the Hub in place of layers, which a trace cannot follow
        output_loading_info=True,
        ignore_mismatched_sizes=True,
        **options,
    )
    missing = [key for key in sorted(report["missing_keys"]) if not key.endswith("num_batches_tracked")]
    shapes = {key: (saved, wanted) for key, saved, wanted in sorted(report["mismatched_keys"])}
    return network, Mismatch(missing, sorted(report["unexpected_keys"]), shapes)


def _with_own_weights(transformers: Any, config: Any, folder: Path) -> tuple[Any, Mismatch]:
    options = {"config": config, "use_safetensors": True, "trust_remote_code": False}
    network, mismatch = _load(transformers.AutoModelForImageClassification, folder, **options)
    # A backbone may be published without a classifier, and with layers that a classifier does not use.
    missing = [key for key in mismatch.missing if key.startswith(f"{network.base_model_prefix}.")]
    return network, Mismatch(missing, [], mismatch.shapes)


def _with_tensors(transformers: Any, config: Any, tensors: Tensors) -> tuple[Any, Mismatch]:
    with torch.device("meta"):
        empty = transformers.AutoModelForImageClassification.from_config(config, trust_remote_code=False)
    tensors = without_prefix(tensors, empty.state_dict().keys())
    network, mismatch = _load(type(empty), None, config=config, state_dict=dict(tensors))
    if saved_outputs := mismatch.saved_outputs(config.num_labels):
        config.num_labels = saved_outputs
        return _load(type(empty), None, config=config, state_dict=tensors)
    return network, mismatch


def _as_size(size: Any) -> tuple[int, int] | None:
    """Return the height and width from any of the ways in which transformers writes a size."""
    if isinstance(size, dict):
        size = size.get("shortest_edge") or (size.get("height"), size.get("width"))
    if isinstance(size, int):
        return size, size
    if isinstance(size, list | tuple) and len(size) == 2 and all(size):
        return size[0], size[1]
    return None


def _processed_size(preprocessor: dict[str, Any]) -> tuple[int, int] | None:
    cropped = _as_size(preprocessor.get("crop_size")) if preprocessor.get("do_center_crop", True) else None
    return cropped or _as_size(preprocessor.get("size"))


def _normalisation(preprocessor: dict[str, Any], channels: int) -> tuple[list[float] | None, list[float] | None]:
    """Return the mean and standard deviation that do to pictures in 0..1 what the preprocessor does to bytes."""
    if not preprocessor:
        return None, None
    mean: list[float] | None = [0.0] * channels
    std: list[float] | None = [1.0] * channels
    # MobileViT's processor saves a mean that it never uses.
    is_mobilevit = str(preprocessor.get("image_processor_type")).startswith("MobileViT")
    if preprocessor.get("do_normalize", "image_mean" in preprocessor) and not is_mobilevit:
        mean = per_channel(preprocessor.get("image_mean"), channels)
        std = per_channel(preprocessor.get("image_std"), channels)
    if mean is None or std is None:
        return None, None
    # These two are EfficientNet's: it may subtract 1 after scaling, and divide by the deviation a second time.
    if preprocessor.get("rescale_offset"):
        mean = [value + 1 for value in mean]
    if preprocessor.get("include_top"):
        std = [value**2 for value in std]
    scale = 255 * preprocessor.get("rescale_factor", 1 / 255) if preprocessor.get("do_rescale", True) else 255
    return [value / scale for value in mean], [value / scale for value in std]
