"""timm's ResNet weights: finding them, checking them, and putting them into an elastic ResNet."""

import functools
import hashlib
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from netcarve.errors import InputError
from netcarve.models.pretrained import backbone_source, hub
from netcarve.models.pretrained.backbone import unreadable_error, weights_file
from netcarve.models.pretrained.base import NO_LICENCE
from netcarve.models.resnet import network
from netcarve.models.resnet.network import STAGES, Block
from netcarve.space import Architecture
from netcarve.space.layers import Elastic

DEFAULT = "timm/resnet18.a1_in1k"
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
source_of = backbone_source


@dataclass(frozen=True)
class Weights:
    """A checked file of weights."""

    source: str
    path: Path
    licence: str
    whole: Architecture  # the uncut network that they belong to
    digest: str

    @property
    def about(self) -> dict[str, str]:
        return {"source": self.source, "licence": self.licence, "sha256": self.digest}

    @torch.no_grad()
    def fill(self, supernet: nn.Module) -> None:
        """Copy in all but the classifier, with the channels inside each block in order of importance."""
        tensors = {name: x.float() for name, x in safetensors.torch.load_file(self.path).items()}
        stem: Any = supernet.get_submodule("stem")
        channels = stem.conv1.in_channels
        if channels != 3:  # each channel then does the work of the mean one
            tensors["conv1.weight"] = tensors["conv1.weight"].sum(1, keepdim=True).repeat(1, channels, 1, 1) / channels
        owners = {"": stem}
        for number, name in enumerate(STAGES, 1):
            blocks = (module for module in supernet.get_submodule(name).modules() if isinstance(module, Block))
            for index, block in enumerate(blocks):
                prefix = f"layer{number}.{index}."
                _sort_channels(tensors, prefix)
                owners |= {prefix: block.body, f"{prefix}downsample.": block.downsample}
        for prefix, owner in owners.items():
            for name, layer in owner.named_children():
                full = layer.full if isinstance(layer, Elastic) else layer
                for key, tensor in full.state_dict().items():
                    if tensor.ndim:  # not a batch norm's count of batches
                        first_channels = tuple(slice(size) for size in tensor.shape)
                        tensor.copy_(tensors[f"{prefix}{name}.{key}"][first_channels])


def _sort_channels(tensors: dict[str, Tensor], prefix: str) -> None:
    """Sort a block's channels by how much each varies after its ReLU, times how strongly the next layer reads it."""
    for number in (1, 2):
        conv, next_conv = f"{prefix}conv{number}.weight", f"{prefix}conv{number + 1}.weight"
        norm, next_norm = f"{prefix}bn{number}.", f"{prefix}bn{number + 1}."
        if next_conv not in tensors:
            return
        normal_quantiles = math.sqrt(2) * torch.linspace(-0.99, 0.99, 64).erfinv()
        spread = (tensors[norm + "weight"] * normal_quantiles[:, None] + tensors[norm + "bias"]).relu().std(0)
        gain = tensors[next_norm + "weight"] / (tensors[next_norm + "running_var"] + 1e-5).sqrt()
        reach = torch.linalg.vector_norm(tensors[next_conv] * gain.view(-1, 1, 1, 1), dim=(0, 2, 3))
        order = (spread * reach).argsort(descending=True, stable=True)
        for name in (conv, *(norm + key for key in ("weight", "bias", "running_mean", "running_var"))):
            tensors[name] = tensors[name][order]
        tensors[next_conv] = tensors[next_conv][:, order]


def fetch(source: str) -> Weights:
    """Find or download the weights at a place that `source_of` returned, and check them."""
    path = weights_file(source)
    try:
        whole, digest = _examine(path, path.stat().st_mtime_ns)
    except (OSError, safetensors.SafetensorError) as error:
        raise unreadable_error(path, error) from error
    return Weights(source, path, hub.licence_in(path.parent) or NO_LICENCE, whole, digest)


@functools.lru_cache(4)
def _examine(path: Path, _modified: int) -> tuple[Architecture, str]:
    """Return the file's network and its SHA-256. The modification time is only a key of the cache."""
    with safetensors.safe_open(path, "pt") as file:
        names = [name for name in list(file.keys()) if not name.startswith("fc.") and "num_batches" not in name]
        shapes = {name: tuple(file.get_slice(name).get_shape()) for name in names}
    values: dict[str, Any] = {"block": "bottleneck" if "layer1.0.conv3.weight" in shapes else "basic"}
    values |= {"resolution": 224, "stages": 4}
    for number, name in enumerate(STAGES, 1):
        depth = len([key for key in shapes if re.fullmatch(rf"layer{number}\.\d+\.conv1\.weight", key)])
        width = (shapes.get(f"layer{number}.0.conv1.weight") or (1,))[0]
        values |= {f"{name}.depth": max(depth, 1), f"{name}.width": width}
    expected = _tensor_shapes(values)
    if wrong := sorted(name for name in {*shapes, *expected} if shapes.get(name) != expected.get(name)):
        raise InputError(
            f"{path} is not one of timm's plain ResNets: it differs at {wrong[0]!r}. Give weights such as {DEFAULT}."
        )
    return Architecture(values), hashlib.sha256(path.read_bytes()).hexdigest()


def _tensor_shapes(whole: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    """Return the shapes of that network's tensors, by timm's names."""
    with torch.device("meta"):
        model = network.build((3, 224, 224), 1, {label: [value] for label, value in whole.items()})
    tensors = model.state_dict()
    return {_timm_name(name): tuple(x.shape) for name, x in tensors.items() if x.ndim and not name.startswith("head")}


def _timm_name(name: str) -> str:
    name = re.sub(r"^stem\.|body\.|full\.", "", name)
    return re.sub(r"^stage(\d)\.candidates\.0\.blocks", r"layer\1", name)
