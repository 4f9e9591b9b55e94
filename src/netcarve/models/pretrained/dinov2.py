"""DINOv2 (Oquab et al., 2023, arXiv:2304.07193), a vision transformer, as the files of transformers store it.

It only ever teaches, so it is a function of its tensors and not a module that could train.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

REPOSITORIES = {f"dinov2-{size}": f"facebook/dinov2-{size}" for size in ("small", "base", "large")}
LICENCE = "apache-2.0"
_HEAD_WIDTH = 64
_PATCH_WEIGHT = "embeddings.patch_embeddings.projection.weight"


def is_dinov2(tensors: dict[str, Tensor]) -> bool:
    """Return whether these are the tensors of the small, base or large model, without registers."""
    needed = {_PATCH_WEIGHT, "encoder.layer.0.layer_scale1.lambda1", "encoder.layer.0.mlp.fc1.weight"}
    return needed <= tensors.keys() and "embeddings.register_tokens" not in tensors


class Dinov2(nn.Module):
    """Maps normalised RGB pictures, whose sides are multiples of `patch`, to a vector each and a feature map."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        super().__init__()
        self.width, _, self.patch, _ = tensors[_PATCH_WEIGHT].shape
        self.depth = sum(name.endswith(".layer_scale1.lambda1") for name in tensors)
        for name, tensor in tensors.items():
            self.register_buffer(name.replace(".", "/"), tensor.to(torch.float32, copy=True))

    def _tensor(self, name: str) -> Tensor:
        return getattr(self, name.replace(".", "/"))

    def _linear(self, x: Tensor, name: str) -> Tensor:
        return F.linear(x, self._tensor(f"{name}.weight"), self._tensor(f"{name}.bias"))

    def _norm(self, x: Tensor, name: str) -> Tensor:
        return F.layer_norm(x, (self.width,), self._tensor(f"{name}.weight"), self._tensor(f"{name}.bias"), eps=1e-6)

    def _attention(self, x: Tensor, name: str) -> Tensor:
        parts = [self._linear(x, f"{name}.attention.{part}") for part in ("query", "key", "value")]
        by_head = [part.unflatten(2, (-1, _HEAD_WIDTH)).transpose(1, 2) for part in parts]
        mixed = F.scaled_dot_product_attention(*by_head).transpose(1, 2).flatten(2)
        return self._linear(mixed, f"{name}.output.dense")

    def _layer(self, x: Tensor, name: str) -> Tensor:
        attended = self._attention(self._norm(x, f"{name}.norm1"), f"{name}.attention")
        x = x + self._tensor(f"{name}.layer_scale1.lambda1") * attended
        hidden = F.gelu(self._linear(self._norm(x, f"{name}.norm2"), f"{name}.mlp.fc1"))
        return x + self._tensor(f"{name}.layer_scale2.lambda1") * self._linear(hidden, f"{name}.mlp.fc2")

    def _tokens(self, patches: Tensor) -> Tensor:
        """Add each patch's position, from a grid that is resized to the picture's, and put the class token first."""
        positions = self._tensor("embeddings.position_embeddings")
        side = math.isqrt(positions.shape[1] - 1)
        grid = positions[:, 1:].unflatten(1, (side, side)).permute(0, 3, 1, 2)
        grid = F.interpolate(grid.float(), patches.shape[2:], mode="bicubic").to(patches.dtype)
        first = self._tensor("embeddings.cls_token") + positions[:, :1]
        return torch.cat([first.expand(len(patches), -1, -1), (patches + grid).flatten(2).transpose(1, 2)], 1)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the class token beside the mean patch token, and the patch tokens as N x C x H x W."""
        bias = self._tensor("embeddings.patch_embeddings.projection.bias")
        patches = F.conv2d(x, self._tensor(_PATCH_WEIGHT), bias, stride=self.patch)
        tokens = self._tokens(patches)
        for number in range(self.depth):
            tokens = self._layer(tokens, f"encoder.layer.{number}")
        tokens = self._norm(tokens, "layernorm")
        feature_map = tokens[:, 1:].transpose(1, 2).unflatten(2, patches.shape[2:])
        return torch.cat([tokens[:, 0], feature_map.mean((2, 3))], 1), feature_map
