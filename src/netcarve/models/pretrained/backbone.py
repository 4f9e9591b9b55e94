"""Loads timm's files into the built-in backbones."""

import os
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

import safetensors.torch
import torch
from torch import nn

from netcarve.errors import InputError
from netcarve.models.backbones import ARCHITECTURES, Checkpoint, find_checkpoint
from netcarve.models.backbones.resnet import resnet_like
from netcarve.models.pretrained import hub
from netcarve.models.pretrained.base import NO_LICENCE, Pretrained, class_names, digest_of, fixed_seed, per_channel
from netcarve.models.pretrained.state_dicts import Mismatch, Tensors, compare

_IMAGENET_CLASSES = 1000


def load_backbone(source: str, channels: int) -> Pretrained:
    """Load the weights at a place that `backbone_source` returned, for pictures of so many channels."""
    path = weights_file(source)
    tensors = read_tensors(path)
    config = hub.read_config(path.with_name(hub.CONFIG))
    # Networks that differ only in padding have the same tensors, so a name decides where there is one.
    folder_name = path.parent.name if os.path.isabs(source) else source.rpartition("/")[2]
    name = str(config.get("architecture") or folder_name.partition(".")[0])
    stem = "conv1.weight" if "conv1.weight" in tensors else "conv_stem.weight"
    if stem in tensors and tensors[stem].ndim == 4 and tensors[stem].shape[1] != channels:
        # Each channel then does the work of the mean one.
        tensors[stem] = tensors[stem].sum(1, keepdim=True).repeat(1, channels, 1, 1) / channels
    architecture, module = _recognise(path, tensors, name, channels)
    is_named_by_timm = "architecture" in config or source.startswith("timm/")
    if is_named_by_timm and name != architecture and stem != "conv1.weight":
        raise InputError(f"{path} is for {name}, which is not built in. Use --model timm:{name} for it.")
    _fill(module, tensors)

    checkpoint = find_checkpoint(architecture)
    assert checkpoint is not None
    settings = timm_settings(checkpoint) | config.get("pretrained_cfg", {})
    licence = checkpoint.licence if source == checkpoint.repository else NO_LICENCE
    _, height, width = settings["input_size"]
    return Pretrained(
        source=source,
        module=module.eval(),
        channels=channels,
        size=(height, width),
        mean=per_channel(settings["mean"], channels),
        std=per_channel(settings["std"], channels),
        classes=class_names(config.get("label_names"), _outputs(tensors)),
        licence=hub.licence_in(path.parent) or licence,
        digest=digest_of(module),
        is_stock=True,
        gray_statistics=(fmean(settings["mean"]), fmean(settings["std"])),
    )


def weights_file(source: str) -> Path:
    """Return the safetensors file of a repository or a folder, or the file that was given."""
    if os.path.isabs(source) and not os.path.isdir(source):
        return Path(source)
    return hub.model_folder(source) / hub.WEIGHTS


def timm_settings(checkpoint: Checkpoint) -> dict:
    """Describe a checkpoint's pictures as timm's `pretrained_cfg` does."""
    return {"input_size": (3, checkpoint.side, checkpoint.side), "mean": checkpoint.mean, "std": checkpoint.std}


def unreadable_error(path: Path, error: Exception) -> InputError:
    return InputError(
        f"{path} is not a readable safetensors file ({error}). Give timm's {hub.WEIGHTS}: pickled weights are never "
        "loaded, because they can run code."
    )


def read_tensors(path: Path) -> Tensors:
    try:
        return safetensors.torch.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise unreadable_error(path, error) from error


def _outputs(tensors: Tensors) -> int:
    head = tensors.get("fc.weight", tensors.get("classifier.weight"))
    return len(head) if head is not None and head.ndim == 2 else _IMAGENET_CLASSES


def _candidates(tensors: Tensors, name: str, channels: int) -> Iterator[tuple[str, nn.Module]]:
    """Yield the architectures that a file may be for, the likeliest first."""
    if "conv1.weight" in tensors:
        # ResNets of every depth were trained on pictures like ResNet-18's.
        architecture = name if name in ARCHITECTURES and name.startswith("resnet") else "resnet18"
        yield architecture, resnet_like(tensors, channels, _outputs(tensors))
        return
    mobile = [architecture for architecture in ARCHITECTURES if not architecture.startswith("resnet")]
    for architecture in sorted(mobile, key=lambda architecture: architecture != name):
        yield architecture, ARCHITECTURES[architecture](channels, _outputs(tensors))


def _recognise(path: Path, tensors: Tensors, name: str, channels: int) -> tuple[str, nn.Module]:
    """Return the architecture that has a file's tensors, and its network, still without values."""
    mismatches = []
    with torch.device("meta"):
        for architecture, module in _candidates(tensors, name, channels):
            mismatch = compare(tensors, module)
            missing = [key for key in mismatch.missing if not key.startswith(("fc.", "classifier."))]
            mismatch = Mismatch(missing, mismatch.unexpected, mismatch.shapes)
            if not mismatch:
                return architecture, module
            mismatches.append(mismatch)
    raise InputError(
        f"{path} is not one of timm's plain ResNets, EfficientNet-Lites or MobileNets. Beside the nearest of them: "
        f"{min(mismatches, key=len)} Give weights such as timm/resnet18.a1_in1k, or name the network with --model."
    )


def _fill(module: nn.Module, tensors: Tensors) -> None:
    """Give values to a network on the meta device. A classifier that the file lacks is initialised."""
    state = {}
    for key, placeholder in module.state_dict().items():
        if key in tensors:
            # The file is mapped into memory, and may be overwritten while the run goes on.
            state[key] = tensors[key].to(placeholder.dtype, copy=True)
        else:
            state[key] = torch.zeros(placeholder.shape, dtype=placeholder.dtype)
    for head in ("fc.weight", "classifier.weight"):
        if head in state and head not in tensors:
            with fixed_seed():
                nn.init.normal_(state[head], std=0.01)
    module.load_state_dict(state, assign=True)
