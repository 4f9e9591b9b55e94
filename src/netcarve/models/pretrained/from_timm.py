"""Loads timm:NAME. The library is imported only for networks that are not built in."""

import difflib
import os
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from netcarve.errors import InputError, short_cause
from netcarve.models.backbones import ARCHITECTURES, Checkpoint, find_checkpoint
from netcarve.models.pretrained import hub
from netcarve.models.pretrained.backbone import load_backbone, timm_settings
from netcarve.models.pretrained.base import NO_LICENCE, Pretrained
from netcarve.models.pretrained.from_factory import load_from_factory
from netcarve.models.pretrained.sources import TIMM
from netcarve.models.space import Shapes


def load_from_timm(source: str, weights: str | None, shapes: Shapes) -> Pretrained:
    """Load a model by its name in timm, or from a repository or a folder in timm's format."""
    name = source.removeprefix(TIMM)
    checkpoint = find_checkpoint(name)
    if checkpoint and weights:
        return load_from_factory(source, partial(_built_in, checkpoint), weights, shapes)
    if checkpoint:
        return replace(load_backbone(checkpoint.repository, channels=3), source=source)

    timm = _import_timm(source)
    name = name.removeprefix("timm/")
    if "/" in name or os.path.isabs(name):
        folder = hub.model_folder(name, [hub.CONFIG] if weights else [hub.WEIGHTS, hub.CONFIG], [hub.CARD])
        settings = _settings_in(folder)
        repository = str(folder)
        name = settings.pop("architecture")
    else:
        settings = _registered_settings(timm, name)
        repository = settings.get("hf_hub_id", "")
    if weights:
        return load_from_factory(source, partial(_untrained, name, settings), weights, shapes)
    if not repository:
        raise InputError(f"timm has no weights for {name} on the Hub. Give your own with --weights.")
    folder = hub.model_folder(repository)
    stock = load_from_factory(source, partial(_trained, name, settings, folder / hub.WEIGHTS), None, shapes)
    return replace(stock, licence=hub.licence_in(folder) or settings.get("license") or NO_LICENCE, is_stock=True)


def _import_timm(source: str) -> Any:
    try:
        import timm
    except ImportError as error:
        raise InputError(
            f"{source} is not built in, and needs the `timm` extra ({short_cause(error)}). Install it with "
            "`pip install timm`."
        ) from error
    return timm


def _registered_settings(timm: Any, name: str) -> dict[str, Any]:
    architecture = name.partition(".")[0]
    if not timm.is_model(architecture):
        similar = difflib.get_close_matches(architecture, timm.list_models())
        advice = f"Did you mean {' or '.join(similar)}?" if similar else "timm.list_models() lists those that it has."
        raise InputError(f"timm has no model {architecture!r}. {advice}")
    try:
        settings = timm.get_pretrained_cfg(name)
    except RuntimeError as error:
        tagged = ", ".join(timm.list_pretrained(f"{architecture}.*")) or architecture
        raise InputError(f"timm has no weights {name!r}. Give one of: {tagged}.") from error
    return settings.to_dict(remove_null=True) if settings else {}


def _settings_in(folder: Path) -> dict[str, Any]:
    config = hub.read_config(folder / hub.CONFIG)
    if "architecture" not in config:
        raise InputError(f"{folder} has no {hub.CONFIG} of timm's. For a model of transformers, use hf:NAME.")
    outer = {key: config[key] for key in ("architecture", "num_classes", "label_names", "model_args") if key in config}
    return config.get("pretrained_cfg", {}) | outer


def _built_in(checkpoint: Checkpoint, in_channels: int, classes: int) -> nn.Module:
    network: Any = ARCHITECTURES[checkpoint.architecture](in_channels, classes)
    network.pretrained_cfg = timm_settings(checkpoint)
    return network


def _untrained(name: str, settings: dict[str, Any], in_channels: int, classes: int) -> nn.Module:
    return _create(name, settings, in_chans=in_channels, num_classes=classes)


def _trained(name: str, settings: dict[str, Any], path: Path, classes: int) -> nn.Module:
    """Create a model with its published weights. One that was published without a head gets a new one."""
    from_file = settings | {"file": str(path), "custom_load": False}
    channels = settings.get("input_size", [3])[0]
    return _create(
        name, from_file, pretrained=True, in_chans=channels, num_classes=settings.get("num_classes") or classes
    )


def _create(name: str, settings: dict[str, Any], **options: Any) -> nn.Module:
    import timm

    fields = timm.models.PretrainedCfg.__dataclass_fields__
    options = settings.get("model_args", {}) | options
    options["pretrained_cfg"] = {key: value for key, value in settings.items() if key in fields}
    with hub.quiet("timm"):
        if settings.get("fixed_input_size"):
            # Only some transformers have the option, and timm has no list of them.
            with suppress(TypeError):
                return timm.create_model(name, **options | {"dynamic_img_size": True})
        return timm.create_model(name, **options)
