"""timm's ResNet weights: finding them, checking them, and putting them into an elastic ResNet."""

import functools
import hashlib
import logging
import math
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from netcarve.errors import InputError
from netcarve.models.resnet import network
from netcarve.models.resnet.network import STAGES, Block
from netcarve.space import Architecture
from netcarve.space.layers import Elastic

DEFAULT = "timm/resnet18.a1_in1k"
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
_FILE = "model.safetensors"


def source_of(name: str | os.PathLike[str]) -> str:
    """Return where the weights of that name are: an absolute path, or a repository of the Hugging Face Hub."""
    text = os.fspath(name)
    path = os.path.expanduser(text)
    if os.path.exists(path):
        return os.path.abspath(path)
    if re.fullmatch(r"resnet\d+(\.\w+)?", text.lower()) and not text.endswith((".safetensors", ".pt", ".pth")):
        return f"timm/{text.lower()}" if "." in text else f"timm/{text.lower()}.a1_in1k"
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", text) and not text.endswith((".safetensors", ".pt", ".pth", ".bin")):
        return text
    raise InputError(
        f"There are no weights {text!r}. Give resnet18, resnet50, a repository such as {DEFAULT}, the path of a "
        ".safetensors file, or none."
    )


def _download(repository: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download  # slow to import

    logger = logging.getLogger("huggingface_hub")
    level = logger.level
    logger.setLevel(logging.ERROR)  # its advice on tokens and retries is not this run's news
    try:
        with suppress(OSError):
            return Path(hf_hub_download(repository, name, local_files_only=True))
        return Path(hf_hub_download(repository, name))
    except Exception as error:  # of HTTP, the network or the disk
        raise InputError(
            f"The weights {repository} cannot be fetched ({type(error).__name__}). Check the name and the network, or "
            f"download https://huggingface.co/{repository}/resolve/main/{name} and give its path to --pretrained."
        ) from error
    finally:
        logger.setLevel(level)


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
    is_local = os.path.isabs(source)
    path = Path(source) if is_local else _download(source, _FILE)
    if os.path.isdir(path):
        path /= _FILE
    card = ""
    with suppress(OSError, InputError):
        readme = path.with_name("README.md") if is_local else _download(source, "README.md")
        card = readme.read_text("utf-8", "replace")
    licence = re.search(r"^license: *[\"']?([\w.+-]+)", card, re.MULTILINE)
    try:
        whole, digest = _examine(path, path.stat().st_mtime_ns)
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(
            f"{path} is not a readable safetensors file ({error}). Give timm's {_FILE}: pickled weights are never "
            "loaded, because they can run code."
        ) from error
    return Weights(source, path, licence[1] if licence else "not stated", whole, digest)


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
