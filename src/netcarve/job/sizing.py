"""The rules that size a run to its data, its device and its budget."""

import math

from netcarve.engine.runtime import Runtime
from netcarve.job.request import Request
from netcarve.limits import Limits
from netcarve.methods.promise import step_seconds
from netcarve.models import elastic
from netcarve.models.elastic import scaling
from netcarve.models.elastic.scaling import reference
from netcarve.models.space import Shapes
from netcarve.space import Architecture
from netcarve.units import format_count

_DEFAULT_EPOCHS = 40


def rounded(amount: float) -> int:
    return int(float(f"{amount:.2g}"))


def default_macs(task: Shapes) -> int:
    """About 20,000 to a pixel, within what trains well on a laptop."""
    return rounded(min(max(20_000 * task.side**2, 2e6), 100e6))


def batch_size(pictures: int, samples: float, task: Shapes, runtime: Runtime) -> int:
    """As large as keeps the hardware busy, while an epoch and the run still have steps enough."""
    on_cpu = runtime.device == "cpu"
    most = (256 * max(1, runtime.threads * runtime.processes // 4) if on_cpu else 1024 * runtime.processes) * min(
        1, 64**2 / task.side**2
    )
    wanted = max(16, min(most, pictures / (24 if on_cpu else 8), samples / 1200))
    return min(2 ** math.floor(math.log2(wanted)), max(pictures, 2))


def pictures_per_second(task: Shapes, network: Architecture, pictures: int, runtime: Runtime) -> float:
    """A rough figure, by formula."""
    batch = batch_size(pictures, math.inf, task, runtime)
    return batch / step_seconds(elastic.layout(network, *task), batch, runtime)


def default_seconds(task: Shapes, network: Architecture, pictures: int, runtime: Runtime) -> int:
    seconds = _DEFAULT_EPOCHS * pictures / pictures_per_second(task, network, pictures, runtime)
    return 60 * min(max(round(seconds / 60), 1), 10)


def export_seconds(request: Request) -> float:
    """To write, check and time a small network, and to write its report."""
    return 2.2 if request.max_latency else 1.9


def enough_pictures(pictures: int) -> float:
    """To train a network well: about 5 epochs of 50,000 pictures, or 60 of 300."""
    return 1000 * math.sqrt(pictures)


def aiming_lower(limits: Limits) -> str:
    return f"Aiming at {format_count(limits.macs or 0)} MACs: a larger network would not finish learning in this time."


def affordable(task: Shapes, limits: Limits, pictures: int, seconds: float, runtime: Runtime) -> Limits:
    """The limits, lowered until a network of that size can be trained well in the time.

    A smaller network that has learnt beats a larger one that has not.
    """
    enough = enough_pictures(pictures)
    floor = max(default_macs(task) / 8, *(elastic.cost(net, *task).macs for net in scaling.smallest(task)))
    while pictures_per_second(task, network := reference(task, limits), pictures, runtime) * seconds < enough:
        lower = rounded(0.8 * elastic.cost(network, *task).macs)
        if lower < floor:
            break
        limits = limits.but(macs=lower)
    return limits
