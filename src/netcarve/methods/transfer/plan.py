"""Plans a run that cuts a trained network: the size of its pictures, its limits, and how many cuts it compares."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import cast

from netcarve.data.dataset import Shape
from netcarve.data.read_options import DataPreview
from netcarve.limits import Limits
from netcarve.methods.plan import Plan, Problem
from netcarve.methods.transfer import budget
from netcarve.methods.transfer.recipes import adapted_recipe
from netcarve.methods.transfer.teacher import compared_pictures
from netcarve.models.cuts.labels import RESOLUTION
from netcarve.models.cuts.space import USUAL_SIDE, CutSpace
from netcarve.models.space import Shapes
from netcarve.space import Architecture
from netcarve.space.blocks import CONVOLUTIONS

SEARCH_SHARE = 0.12  # of the budget
_FEWEST_CANDIDATES = 3
_MOST_CANDIDATES = 12
_LARGEST_KEPT_SIDE = 256
_ODD_SIZE = (45, 67)  # a network that runs at this size runs at any
_MACS_PER_VALUE = 100  # that take as long to train as writing one output of a convolution does
_RESNET_SLOWNESS = 1.14  # ResNet-18's, by the formula of `slowness`


def _space(problem: Problem, limits: Limits) -> CutSpace:
    return cast(CutSpace, problem.space(limits))


def original_architecture(space: CutSpace, typical: Architecture) -> Architecture:
    """Return the uncut network that teaches. A backbone has no resolution of its own, and takes the run's."""
    return space.whole | {RESOLUTION: typical[RESOLUTION]} if space.is_backbone else space.whole


def _pictures_to_score(space: CutSpace, pictures: int) -> int:
    """Return how many pictures score a cut. Labels are a noisier guide than the outputs of a trained head."""
    classes = space.shapes.classes
    return budget.probe_pictures(classes, pictures) if space.is_backbone else compared_pictures(classes, pictures)


def slowness(space: CutSpace) -> float:
    """Return how many times as long as a ResNet's one of the network's multiply-accumulates takes to train."""
    convolutions = [block for block in space.blocks(space.whole) if block.kind in CONVOLUTIONS]
    values = sum(block.channels * block.height * block.width for block in convolutions)
    return (1 + _MACS_PER_VALUE * values / space.cost(space.whole).macs) / _RESNET_SLOWNESS


def _limits_and_time(problem: Problem) -> tuple[Limits, float | None]:
    space = _space(problem, problem.limits)
    return budget.limits_and_time(problem, slowness(space), may_aim_lower=space.is_backbone)


def likely_size(sizes: Mapping[str, Sequence[int]]) -> tuple[int, int]:
    """Return the size that a network was most likely trained at, given its pictures' smallest, median and largest."""
    height, width = sizes["median"]
    is_uniform = sizes["smallest"] == sizes["largest"]
    return (height, width) if is_uniform and max(height, width) <= _LARGEST_KEPT_SIDE else (USUAL_SIDE, USUAL_SIDE)


def input_shape(problem: Problem, preview: DataPreview) -> Shape:
    """Return the shape that a trained network takes. For a backbone, shrink large pictures to what it will use."""
    height, width = problem.image_size or likely_size(preview.sizes)
    space = _space(replace(problem, shapes=Shapes((preview.channels, height, width), preview.classes)), Limits())
    pretrained = space.pretrained
    if not problem.image_size:
        is_flexible = space.is_backbone and space.original.runs_at(_ODD_SIZE)
        # It learnt at about the usual side, and a trace at a photograph's own size would take gigabytes.
        height, width = preview.shrunk(USUAL_SIDE**2) if is_flexible else pretrained.size or (height, width)
    problem = replace(problem, shapes=Shapes((pretrained.channels, height, width), preview.classes))
    if not space.is_backbone:
        # Latency cannot be judged yet, but other limits are refused before the slow decoding.
        problem.typical_architecture(problem.limits.but(latency_ms=None, predictor=None))
        return problem.shapes.input_shape

    limits, _ = _limits_and_time(problem)
    side = (problem.architecture or _space(problem, limits).baseline())[RESOLUTION]
    scale = 1 if problem.image_size else min(1, side / problem.shapes.side)
    return pretrained.channels, max(1, round(height * scale)), max(1, round(width * scale))


def plan(problem: Problem) -> Plan:
    plan = budget.fine_tuning_plan(problem, *_limits_and_time(problem))
    space = _space(problem, plan.limits)
    typical = problem.typical_architecture(plan.limits)
    plan.shortlist = [typical]
    plan.notes[:0] = _notes(problem, space)
    macs = space.cost(typical).macs
    plan.recipe = adapted_recipe(plan.recipe, space, typical, macs * slowness(space))
    plan.original_cost = space.cost(original_architecture(space, typical)).macs / macs
    plan.min_pictures = _pictures_to_score(space, problem.pictures) / budget.PROBES_PER_TRAINED_PICTURE

    if plan.seconds:
        samples = plan.seconds * budget.macs_a_second(problem.runtime) / (macs * slowness(space))
    else:
        samples = (problem.epochs or 0) * problem.pictures
    affordable = round(SEARCH_SHARE * samples / plan.min_pictures)
    count = min(_MOST_CANDIDATES, max(_FEWEST_CANDIDATES, affordable))
    plan.options = {"candidates": count if problem.searches else 1}
    return plan


def _notes(problem: Problem, space: CutSpace) -> list[str]:
    pretrained = space.pretrained
    notes = [f"Starting from {pretrained.source} (licence: {pretrained.licence})."]
    if not (space.is_backbone or problem.image_size):
        _, height, width = problem.shapes.input_shape
        notes.append(f"Taking it to be trained on {height}x{width} pictures. If it was not, give --image-size.")
    return notes
