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
        **Darts.defaults,
        "rate": 0.1,
        "final_rate": 0.0,
        "warmup": 15,
        "arch_rate": 6e-4,
        "partial": 4,
    }

    @classmethod
    def rebuilds(cls, space: Space, options: Values) -> list[dict[str, Any]]:
        super().rebuilds(space, options)
        if options["partial"] < 1:
            raise InputError("partial is the number of parts that the channels are cut into, so it is at least 1.")
        return [{"partial": options["partial"]} if "partial" in space.info.defaults else {}]

    @classmethod
    def logits(cls, model: nn.Module, space: Space, options: Values) -> Logits:
        """A space that cannot be built with partial channels has them masked, wherever a choice keeps its shape."""
        logits = Logits(model, weigh_edges=True)
        if "partial" not in space.info.defaults:

            def note(choice: Any, inputs: tuple, output: Any) -> None:
                keeps = len(inputs) == 1 and getattr(inputs[0], "shape", 0) == getattr(output, "shape", None)
                logits.shares[choice] = max(logits.shares.get(choice, 0), 1 / options["partial"] if keeps else 1)

            hooks = [c.register_forward_hook(note) for _, c in logits.choices if isinstance(c, LayerChoice)]
            with mode(model, training=False), torch.no_grad():
                logits.mix()
                model(torch.zeros(2, *space.shapes.input_shape))
            for hook in hooks:
                hook.remove()
        return logits
