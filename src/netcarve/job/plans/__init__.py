"""From a request and its data to settings: every automatic choice is made here, once."""

from netcarve.job.plans.base import Planner
from netcarve.job.plans.carve import CarvePlanner
from netcarve.job.plans.general import GeneralPlanner
from netcarve.job.plans.paper import PaperPlanner
from netcarve.job.request import Request

__all__ = ["Planner", "planner_class", "planner_for"]


def planner_class(request: Request) -> type[Planner]:
    if request.paper:
        return PaperPlanner
    return CarvePlanner if request.space == "elastic" and request.method in ("carve", "train") else GeneralPlanner


def planner_for(request: Request) -> Planner:
    return planner_class(request)(request)
