"""From a request and its data to settings: every automatic choice is made here, once."""

from netcarve.job.plans.base import Planner
from netcarve.job.plans.carve import CarvePlanner
from netcarve.job.plans.general import GeneralPlanner
from netcarve.job.plans.paper import PaperPlanner
from netcarve.job.plans.transfer import TransferPlanner
from netcarve.job.request import Request
from netcarve.job.settings import Settings

__all__ = ["Planner", "planner_class", "planner_for"]


def planner_class(request: Request) -> type[Planner]:
    if request.paper:
        return PaperPlanner
    if request.pretrained not in (None, "auto"):
        return TransferPlanner
    return CarvePlanner if request.space == "elastic" and request.method in ("carve", "train") else GeneralPlanner


def planner_for(request: Request, begun: Settings | None = None) -> Planner:
    """A run that has begun may have chosen pretrained weights by itself."""
    if begun and begun.pretrained:
        return TransferPlanner(request, begun.pretrained["source"])
    return planner_class(request)(request)
