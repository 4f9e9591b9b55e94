"""The built-in architectures and their published weights, under timm's names."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torch import nn

from netcarve.models.backbones import mobilenet_v4
from netcarve.models.backbones.efficientnet_lite import EfficientNetLite
from netcarve.models.backbones.mobilenet_v3 import LARGE, SMALL, MobileNetV3
from netcarve.models.backbones.resnet import BasicBlock, Bottleneck, resnet

# Each builds a network from the number of input channels and the number of classes. Where two have the same
# tensors, a file that does not say which it is for is taken to be for the first.
ARCHITECTURES: dict[str, Callable[[int, int], nn.Module]] = {
    "resnet18": partial(resnet, BasicBlock, (2, 2, 2, 2)),
    "resnet34": partial(resnet, BasicBlock, (3, 4, 6, 3)),
    "resnet50": partial(resnet, Bottleneck, (3, 4, 6, 3)),
    "resnet101": partial(resnet, Bottleneck, (3, 4, 23, 3)),
    "resnet152": partial(resnet, Bottleneck, (3, 8, 36, 3)),
    "tf_efficientnet_lite0": partial(EfficientNetLite, 0, tf=True),
    "tf_efficientnet_lite1": partial(EfficientNetLite, 1, tf=True),
    "tf_efficientnet_lite2": partial(EfficientNetLite, 2, tf=True),
    "tf_efficientnet_lite3": partial(EfficientNetLite, 3, tf=True),
    "tf_efficientnet_lite4": partial(EfficientNetLite, 4, tf=True),
    "efficientnet_lite0": partial(EfficientNetLite, 0),
    "mobilenetv3_large_100": partial(MobileNetV3, LARGE),
    "mobilenetv3_small_100": partial(MobileNetV3, SMALL),
    "tf_mobilenetv3_large_100": partial(MobileNetV3, LARGE, tf=True),
    "tf_mobilenetv3_small_100": partial(MobileNetV3, SMALL, tf=True),
    "mobilenetv4_conv_small": mobilenet_v4.small,
    "mobilenetv4_conv_medium": mobilenet_v4.medium,
    "mobilenetv4_conv_large": mobilenet_v4.large,
}


class Checkpoint(NamedTuple):
    """Published weights, with the side and the normalisation of the pictures that they were trained on."""

    architecture: str
    tag: str
    side: int
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    licence: str = "apache-2.0"

    @property
    def name(self) -> str:
        return f"{self.architecture}.{self.tag}"

    @property
    def repository(self) -> str:
        return f"timm/{self.name}"


_HALF = (0.5, 0.5, 0.5)
# These are the weights that timm takes for each architecture when no tag is given.
CHECKPOINTS = (
    Checkpoint("resnet18", "a1_in1k", 224),
    Checkpoint("resnet34", "a1_in1k", 224),
    Checkpoint("resnet50", "a1_in1k", 224),
    Checkpoint("resnet101", "a1h_in1k", 224),
    Checkpoint("resnet152", "a1h_in1k", 224),
    Checkpoint("tf_efficientnet_lite0", "in1k", 224, _HALF, _HALF),
    Checkpoint("tf_efficientnet_lite1", "in1k", 240, _HALF, _HALF),
    Checkpoint("tf_efficientnet_lite2", "in1k", 260, _HALF, _HALF),
    Checkpoint("tf_efficientnet_lite3", "in1k", 300, _HALF, _HALF),
    Checkpoint("tf_efficientnet_lite4", "in1k", 380, _HALF, _HALF),
    Checkpoint("efficientnet_lite0", "ra_in1k", 224),
    Checkpoint("mobilenetv3_large_100", "ra_in1k", 224),
    Checkpoint("mobilenetv3_small_100", "lamb_in1k", 224),
    Checkpoint("tf_mobilenetv3_large_100", "in1k", 224, _HALF, _HALF),
    Checkpoint("tf_mobilenetv3_small_100", "in1k", 224, _HALF, _HALF),
    Checkpoint("mobilenetv4_conv_small", "e2400_r224_in1k", 224),
    Checkpoint("mobilenetv4_conv_medium", "e500_r256_in1k", 256),
    Checkpoint("mobilenetv4_conv_large", "e600_r384_in1k", 384),
)


def find_checkpoint(name: str) -> Checkpoint | None:
    """Return the weights that timm means by a name, with or without its tag, if the catalogue has them."""
    for checkpoint in CHECKPOINTS:
        if name in (checkpoint.architecture, checkpoint.name, checkpoint.repository):
            return checkpoint
    return None
