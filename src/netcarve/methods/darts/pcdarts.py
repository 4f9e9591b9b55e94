"""PC-DARTS (Xu et al., 2020)."""

from typing import Any, ClassVar

import torch
from torch import nn

from netcarve.engine.placement import mode
from netcarve.errors import InputError
from netcarve.methods.darts.method import Darts
from netcarve.methods.darts.relaxation import Logits
from netcarve.models.space import Space, Values
from netcarve.space import LayerChoice


class PcDarts(Darts):
    """Only one in `partial` of the channels goes through an edge, and a node learns a weight for each edge."""

    defaults: ClassVar[Values] = {
        "rate": 0.1,
        "final_rate": 0.0,
        "warmup": 15,
        "arch_rate": 6e-4,
        "partial": 4,
    }

    @classmethod
    def stage_options(cls, space: Space, options: Values) -> list[dict[str, Any]]:
        super().stage_options(space, options)
        if options["partial"] < 1:
            raise InputError("partial is the number of parts that the channels are cut into, so it is at least 1.")
        return [{"partial": options["partial"]} if "partial" in space.info.defaults else {}]

    @classmethod
    def create_logits(cls, model: nn.Module, space: Space, options: Values) -> Logits:
        logits = Logits(model, weigh_edges=True)
        if "partial" not in space.info.defaults:
            _mask_channels(model, logits, space, 1 / options["partial"])
        return logits


def _mask_channels(model: nn.Module, logits: Logits, space: Space, share: float) -> None:
    """Sample channels by a mask, in a space that cannot be built with fewer, wherever a choice keeps its shape."""

    def set_share(choice: Any, inputs: tuple, output: Any) -> None:
        keeps_shape = len(inputs) == 1 and getattr(inputs[0], "shape", 0) == getattr(output, "shape", None)
        logits.shares[choice] = max(logits.shares.get(choice, 0), share if keeps_shape else 1)

    hooks = [choice.register_forward_hook(set_share) for _, choice in logits.choices if isinstance(choice, LayerChoice)]
    with mode(model, training=False), torch.no_grad():
        logits.mix()
        model(torch.zeros(2, *space.shapes.input_shape))
    for hook in hooks:
        hook.remove()
