"""Checks the values of --pretrained, --model and --teacher, and puts them in the form that a run's settings store."""

import os
import re
from typing import Any

from netcarve import own_code
from netcarve.errors import InputError
from netcarve.models.backbones import ARCHITECTURES, find_checkpoint
from netcarve.models.pretrained import dinov2

DEFAULT_BACKBONES = ("timm/tf_efficientnet_lite0.in1k", "timm/resnet18.a1_in1k")
DEFAULT_TEACHER = dinov2.REPOSITORIES["dinov2-small"]
TIMM = "timm:"
TRANSFORMERS = "hf:"
_REPOSITORY = r"\w[\w.-]*/[\w.-]+"
_WEIGHT_FILES = (".safetensors", ".pt", ".pth", ".bin")
_SHORT_NAMES = {
    **{f"lite{number}": f"tf_efficientnet_lite{number}" for number in range(5)},
    **{f"efficientnet_lite{number}": f"tf_efficientnet_lite{number}" for number in range(5)},
    **{f"mobilenetv3_{size}": f"mobilenetv3_{size}_100" for size in ("small", "large")},
    **{f"mobilenetv4_{size}": f"mobilenetv4_conv_{size}" for size in ("small", "medium", "large")},
}


def backbone_source(name: str | os.PathLike[str]) -> str:
    """Return where the weights of that name are: an absolute path, or a repository of the Hugging Face Hub."""
    text = os.fspath(name)
    path = os.path.expanduser(text)
    if os.path.exists(path):
        return os.path.abspath(path)
    if not text.endswith(_WEIGHT_FILES):
        if repository := _built_in_repository(text):
            return repository
        if re.fullmatch(_REPOSITORY, text):
            return text
    raise InputError(
        f"There are no weights {text!r}. Give lite0 to lite4, mobilenetv3_small or _large, mobilenetv4_small, _medium "
        f"or _large, resnet18, resnet50, a repository such as {DEFAULT_BACKBONES[1]}, the path of a .safetensors "
        "file, or none. For another network of timm's, use --model timm:NAME."
    )


def teacher_source(name: str | os.PathLike[str]) -> str:
    """Return where a teacher's weights are: DINOv2's, or those of any backbone."""
    text = os.fspath(name).removeprefix(TRANSFORMERS).removeprefix(TIMM)
    short_name = text.lower().replace("_", "-")
    if short_name in ("dinov2", *dinov2.REPOSITORIES):
        return dinov2.REPOSITORIES.get(short_name, DEFAULT_TEACHER)
    try:
        return backbone_source(text)
    except InputError as error:
        raise InputError(
            f"There is no teacher {text!r}. Give {', '.join(dinov2.REPOSITORIES)}, a backbone such as resnet50, "
            "the repository or the .safetensors file of one of those, or none."
        ) from error


def _built_in_repository(text: str) -> str | None:
    name = text.lower().replace("-", "_")
    if re.fullmatch(r"resnet\d+", name):
        return f"timm/{name}.a1_in1k"
    if checkpoint := find_checkpoint(_SHORT_NAMES.get(name, name)):
        return checkpoint.repository
    architecture, _, tag = name.partition(".")
    is_built_in = architecture in ARCHITECTURES or re.fullmatch(r"resnet\d+", architecture)
    if is_built_in and re.fullmatch(r"\w+", tag):
        return f"timm/{name}"
    return None


def model_source(model: Any) -> str:
    """Return timm:NAME, hf:NAME, FILE.py:NAME with the whole path, or python:NAME for a module or a factory."""
    if not isinstance(model, str | os.PathLike):
        if callable(model):
            return own_code.reference_to(model, "build")
        raise InputError(f"A model is an nn.Module, or a function that builds one, not a {type(model).__name__}.")
    text = os.fspath(model)
    for library in (TIMM, TRANSFORMERS):
        if text.startswith(library):
            return library + _name_in_library(library, text.removeprefix(library))
    if text.startswith(own_code.IN_PYTHON):
        return text
    if own_code.is_reference(text):
        return own_code.reference_to(text, "build")
    raise InputError(f"There is no model {text!r}. Give FILE.py:FACTORY, timm:NAME or hf:NAME.{_hint(text)}")


def _name_in_library(library: str, name: str) -> str:
    """Return the absolute path of a folder, or else the name of a model or a repository."""
    name = name.removeprefix("hf-hub:").removeprefix("hf_hub:")  # timm's own spellings of a repository
    folder = os.path.expanduser(name)
    is_timm_name = library == TIMM and re.fullmatch(r"\w[\w.-]*", name)
    if os.path.isdir(folder) and not is_timm_name:
        return os.path.abspath(folder)
    if re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        return name
    example = "resnet18" if library == TIMM else "microsoft/resnet-50"
    raise InputError(f"{name!r} is neither a model's name nor a folder. Give one such as {library}{example}.")


def _hint(text: str) -> str:
    if text.endswith((*_WEIGHT_FILES, ".ckpt")):
        return " A file of weights goes to --weights, and --model names the code of its network."
    if repository := _built_in_repository(text):
        name = repository.removeprefix("timm/")
        return f" For the built-in backbone, use --pretrained {text} or --model timm:{name}."
    return ""
