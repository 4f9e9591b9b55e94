"""netcarve inspect DATA --model: what can be cut from a trained network, and what must stay whole."""

from typing import Any

from netcarve.errors import InputError
from netcarve.limits import Limits
from netcarve.methods.transfer.plan import likely_size
from netcarve.models.cuts.original import Original
from netcarve.models.cuts.space import CutSpace
from netcarve.models.pretrained import load_model
from netcarve.models.space import Shapes


def inspect_model(data: dict[str, Any], model: Any, weights: str | None, size: list[int] | None) -> dict[str, Any]:
    """Load and trace a network for the data that `inspect` has described."""
    if model is None or data["kind"] != "data":
        raise InputError("To inspect a network, give it with its pictures: netcarve inspect DATA --model NAME.")
    classes = len(data["classes"])
    height, width = size or likely_size(data["sizes"])
    pretrained = load_model(model, weights, Shapes((data["input_shape"][0], height, width), classes))
    if pretrained.size and not size:
        height, width = pretrained.size
    input_shape = (pretrained.channels, height, width)
    space = CutSpace(Shapes(input_shape, classes), Limits(), {}, Original(pretrained))
    trace = space.trace()
    return {
        "source": pretrained.source,
        "input_shape": list(input_shape),
        **space.cost(space.whole)._asdict(),
        "resolutions": list(space.resolutions()),
        "ends": list(trace.ends),
        "blocks": [block.name for block in trace.residuals.values()],
        "groups": list(trace.groups),
        "stays_whole": space.stays_whole(),
    }
