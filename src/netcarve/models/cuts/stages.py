"""Splits a built cut into its stages, so that the first of them can be frozen and run faster."""

import copy
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, fx, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from netcarve.models.cuts.building import Builder

_FIRST_STRIDE = 4  # the layers before this stride belong to the first stage


def stages_of(builder: Builder) -> tuple[list[fx.GraphModule], fx.GraphModule]:
    """Return the parts of a body that each end in the last feature map of a size, and the pooling after them.

    They share the body's layers. A ResNet, a MobileNet or an EfficientNet has four, at strides 4, 8, 16 and 32.
    """
    nodes = list(builder.body.graph.nodes)[:-1]  # without the output
    path = builder.trace.path(builder.cut)
    side = path[0].shape[2]
    last_of_size = {}
    for step in builder.trace.feature_maps.values():
        is_pooled = step.shape[2] == 1 and side > 32
        if step in path and step.shape[2] <= -(-side // _FIRST_STRIDE) and not is_pooled:
            last_of_size[step.shape[2]] = nodes.index(builder.node_of(step))
    ends = [0, *last_of_size.values(), len(nodes) - 1]
    *stages, pooling = (_part(builder.body, nodes[start + 1 : end + 1]) for start, end in itertools.pairwise(ends))
    return stages, pooling


def _part(body: fx.GraphModule, nodes: Sequence[fx.Node]) -> fx.GraphModule:
    """Return the module of some consecutive nodes, which need only one tensor from before them."""
    graph = fx.Graph()
    x = graph.placeholder("x")
    copies: dict[fx.Node, fx.Node] = {}
    for node in nodes:
        copies[node] = graph.node_copy(node, lambda source: copies.get(source, x))
    graph.output(copies[nodes[-1]] if nodes else x)
    return fx.GraphModule(body, graph)


class Frozen(nn.Module):
    """A copy of some layers that only infers, with their batch norms folded into the convolutions."""

    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.layers = copy.deepcopy(nn.Sequential(*layers)).eval()
        for chain in self.layers.modules():
            if isinstance(chain, nn.Sequential) and hasattr(chain, "conv"):
                _fold(chain)
        self.requires_grad_(False)

    def train(self, mode: bool = True) -> "Frozen":
        return super().train(False)

    @torch.no_grad()
    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x)


def _fold(chain: nn.Sequential) -> None:
    if hasattr(chain, "batch_norm"):
        chain.conv = fuse_conv_bn_eval(chain.conv, chain.batch_norm)  # type: ignore[type-var, arg-type]
        del chain.batch_norm
    for layer in chain:
        if hasattr(layer, "inplace"):
            layer.inplace = True  # type: ignore[assignment]
