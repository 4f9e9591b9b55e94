"""Chooses the optimizer and the learning rate that fine-tune a cut."""

from dataclasses import replace

from netcarve.models.cuts.space import CutSpace
from netcarve.space import Architecture
from netcarve.space.blocks import CONVOLUTIONS, Block
from netcarve.training.evaluation import CALIBRATION_PICTURES
from netcarve.training.recipe import Recipe

_PASSES = 3  # the work of a training step, in forward passes
_MUON_RATE = 0.14
_MUON_FILTER_RATE = 0.4  # with the rate, this turns a filter by 0.008 radians a step in a run of 400 steps
_UNNORMALISED_RATE = 0.003  # which comes to 0.00015 in a run of 400 steps


def adapted_recipe(recipe: Recipe, space: CutSpace, cut: Architecture, step_macs: float) -> Recipe:
    """Adapt a recipe for Adam to a cut. `step_macs` is what one picture's forward pass takes as long as."""
    recipe = replace(recipe, calibration=CALIBRATION_PICTURES)
    blocks = space.blocks(cut)
    layers = [block for block in blocks if block.kind in (*CONVOLUTIONS, "product")]
    batch_norms = [block for block in blocks if block.kind in ("norm", "folded_norm")]
    if 2 * len(batch_norms) < len(layers):  # as in a transformer, which a high rate would ruin
        return replace(recipe, rate=_UNNORMALISED_RATE)
    # Muon learns more in a step than Adam does, but its own work does not shrink with the pictures.
    muon_macs = sum(_orthogonalising_macs(block) for block in layers if block.kind in CONVOLUTIONS)
    if muon_macs > _PASSES * recipe.batch_size * step_macs:
        return recipe
    return replace(recipe, optimizer="muon", rate=_MUON_RATE, filter_rate=_MUON_FILTER_RATE)


def _orthogonalising_macs(convolution: Block) -> int:
    """Count the matrix products of `muon.orthogonalise` for one layer's filters."""
    short, long = sorted([convolution.channels, convolution.reads])
    return 2 * short**2 * long + 13 * short**3
