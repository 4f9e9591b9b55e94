"""Cuts a trained network to the limits, and trains the cut with the whole network as its teacher.

1. The whole network gets a head for the data's classes, and one backward pass ranks its channels and blocks.
2. At each of a few resolutions and ends, the least important parts go until the network fits.
3. Each such cut is repaired and scored, without training.
4. The best one is distilled from the whole network.
"""

import functools
import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

from torch import Tensor, nn

from netcarve.data.dataset import Shape
from netcarve.data.read_options import DataPreview
from netcarve.engine import processes
from netcarve.methods import fronts
from netcarve.methods.base import Method
from netcarve.methods.plan import Plan, Problem, Workload
from netcarve.methods.scoreboard import Score, Scores
from netcarve.methods.transfer import plan as planning
from netcarve.methods.transfer import repair
from netcarve.methods.transfer.distillation import Distillation
from netcarve.methods.transfer.importance import Importance, covariance_bytes, measure_importance
from netcarve.methods.transfer.latency import fit_to_measurements
from netcarve.methods.transfer.probe import features_of, least_squares, probe_pictures, ridge
from netcarve.methods.transfer.teacher import Teacher, compared_pictures, create_teacher, head_outputs
from netcarve.models.cuts.building import Builder
from netcarve.models.cuts.labels import END, NATURAL_END, RESOLUTION
from netcarve.models.cuts.shrinking import Harms
from netcarve.models.cuts.space import CutSpace
from netcarve.models.space import Space, Values
from netcarve.space import Architecture
from netcarve.training.context import Context
from netcarve.training.profiler import Profiler, weight_bytes

log = logging.getLogger(__name__)
_FEWEST_SCORED = 2  # however short the time
_FROZEN_STRIDE = 4  # the layers whose feature maps have at least a quarter of the side


class Transfer(Method):
    """Searches a `CutSpace`. With the option "candidates" at 1, it trains the context's one architecture."""

    space: CutSpace
    default_space = "cuts"
    search_share = 0
    searcher = None
    keeps_weights = True

    @classmethod
    def input_shape(cls, problem: Problem, preview: DataPreview) -> Shape:
        return planning.input_shape(problem, preview)

    @classmethod
    def plan(cls, problem: Problem, profiler: Profiler) -> Plan:
        return planning.plan(problem)

    @classmethod
    def workloads(cls, space: Space, options: Values, shortlist: Sequence[Architecture]) -> Iterator[Workload]:
        space = cast(CutSpace, space)
        original = planning.original_architecture(space, shortlist[0])
        teacher = space.network(original)
        # No cut needs more than the whole network. Beside it lie the weights as loaded, and the teacher.
        yield Workload(teacher, 2 * weight_bytes(teacher) + 2 * covariance_bytes(space.trace()))

    @functools.cached_property
    def choices(self) -> dict[str, list[Any]]:
        return self.space.values

    @property
    def has_choice(self) -> bool:
        return self.options["candidates"] > 1

    @functools.cached_property
    def teacher(self) -> Teacher:
        original = planning.original_architecture(self.space, self.context.shortlist[0])
        return create_teacher(self.space, original, self.context)

    @functools.cached_property
    def importance(self) -> Importance:
        """The first process's measurement, since cards differ in rounding and all must propose the same cuts."""
        teacher = self.teacher
        return processes.team().first(lambda: measure_importance(teacher, self.context))

    # Searching.

    def search(self) -> Sequence[Architecture]:
        self.context.supervisor.emit("phase", phase=self.phase)
        decision = self.teacher.head
        if decision.is_surprising:
            log.warning(decision.explanation)
        started = self.context.clock.fraction()
        harms = self.importance.harms
        if not self.has_choice:
            return self.context.shortlist

        proposals = self._proposals(harms)

        def propose(scores: Scores) -> list[Architecture]:
            return list(
                itertools.islice((cut for cut in proposals if cut not in scores), self.context.runtime.processes)
            )

        def is_late() -> bool:
            clock = self.context.clock
            is_over = clock.timed and clock.fraction() >= started + planning.SEARCH_SHARE
            return is_over and len(self.scoreboard) >= _FEWEST_SCORED

        self.score_candidates(propose, most=self.options["candidates"], stop=is_late)
        if not decision.is_kept:
            probed = self.context.train.some(probe_pictures(self.space.shapes.classes, len(self.context.train)))
            fronts.warn_if_uninformative(self.scoreboard, self.context.task, probed)
        best = self.scoreboard.ranking()[0]
        if self.context.timer:
            best = fit_to_measurements(self.context, self.space, best, functools.partial(self._within_latency, best))
        return [best]

    def _within_latency(self, like: Architecture, predicted_ms: float) -> Architecture:
        """Return the best cut that is predicted to take at most `predicted_ms`, with the end of `like`.

        It has the resolution of `like` too, unless only a lower one is fast enough.
        """
        space = self.space
        assert space.limits.predictor
        limits = space.limits.but(latency_ms=predicted_ms / space.limits.predictor.headroom)
        for resolution in space.resolutions(like[RESOLUTION]):
            start = space.whole | {RESOLUTION: resolution, END: like[END]}
            cut = space.fitted(start, self.importance.harms, limits=limits)
            if space.fraction_used(cut, limits) <= 1:
                break
        return cut

    def _proposals(self, harms: Harms) -> Iterator[Architecture]:
        """Yield different cuts within the limits, in the order in which they are worth the time."""
        seen = set()
        for resolution, end, share in self._starts():
            cut = self.space.fitted(self.space.whole | {RESOLUTION: resolution, END: end}, harms, share)
            if cut not in seen and self.space.meter.fits(cut):
                seen.add(cut)
                yield cut
        if not seen:
            yield self.context.shortlist[0]

    def _starts(self) -> Iterator[tuple[int, str, float]]:
        """Yield a resolution, an end and the share of the limits to shrink to. Shares below 1 are for the front."""
        space = self.space
        typical = self.context.shortlist[0]
        top = self.teacher.builder.cut[RESOLUTION]
        higher = sorted(space.resolutions(top, at_least=typical[RESOLUTION] + 1))
        lower = list(itertools.islice(space.resolutions(typical[RESOLUTION] - 1), 1))
        # The plan's guess and its neighbours: a higher resolution leaves fewer channels.
        for side in [typical[RESOLUTION], *higher[:1], *lower, *higher[1:2]]:
            yield side, typical[END], 1
        # Without the last stage.
        for end in space.trace().ends[:1]:
            yield typical[RESOLUTION], end, 1
        # Cheaper cuts, for the front.
        used = space.fraction_used(typical)
        for times in fronts.CHEAPER_BY[:2]:
            yield min(space.resolution_for(used / times), typical[RESOLUTION]), typical[END], used / times
        # If there is time, every end at every higher resolution.
        for end, side in itertools.product(space.trace().heads, higher):
            yield side, end, 1

    def repaired(self, architecture: Architecture) -> tuple[nn.Sequential, Builder]:
        """Build a cut from the most important channels, and refit the layers that have lost inputs."""
        builder = self.space.builder(architecture, self.importance.ranking)
        repair.repair(builder, self.importance)
        network = self.space.assemble(builder)
        head = network[-1]
        if architecture[END] == NATURAL_END:
            kept, _ = builder.kept_channels(builder.head_step)
            full_head = {key: x.cpu() for key, x in self.teacher.network[-1].state_dict().items()}
            head.load_state_dict(full_head | {"weight": full_head["weight"][:, kept]})
            repair.refit(head, full_head["weight"], kept, self.importance.moments[builder.head_step.name])
        return network, builder

    def score(self, candidate: Architecture) -> Score:
        """Repair a cut and refit its head. The score is minus the head's leave-one-out error."""
        network, _ = self.repaired(candidate)
        logits = self.teacher.logits
        return self._score_on_labels(network) if logits is None else self._score_on_logits(network, logits)

    def _score_on_labels(self, network: nn.Sequential) -> Score:
        context = self.context
        count = probe_pictures(self.space.shapes.classes, len(context.train))
        fit = ridge(*features_of(network[:-1], context, count, batch_stats=True), context.task)
        return Score(-fit.error, fit.accuracy, fit.error, details={"head.weight": fit.weight, "head.bias": fit.bias})

    def _score_on_logits(self, network: nn.Sequential, targets: Tensor) -> Score:
        """Fit the head to the original's logits. The error is the share of their variance that it misses."""
        count = compared_pictures(self.space.shapes.classes, len(self.context.train))
        features, labels, counts = features_of(network[:-1], self.context, count, batch_stats=True)
        missing = targets - head_outputs(network, features)
        fit = least_squares(features, _centred(missing), counts)
        error = fit.error / max(float(_centred(targets).var(0).sum()), 1e-12)
        accuracy = float(self.context.task.correct(targets - fit.residuals, labels).float().mean())
        head = {key: x.cpu() for key, x in network[-1].state_dict().items()}
        details = {"head.weight": head["weight"] + fit.weight.float(), "head.bias": head["bias"] + fit.bias.float()}
        return Score(-error, accuracy, error, details=details)

    def expected_error(self, combined_score: float) -> float | None:
        # The distance from a teacher is not in proportion to an error.
        return None if self.teacher.head.is_kept else 0.01 - combined_score

    def _event_fields(self, score: Score) -> dict[str, Any]:
        return super()._event_fields(score) | {"split": "train"}

    def findings(self, winner: Architecture) -> dict[str, Any]:
        head = self.teacher.head
        original = {"head": "kept" if head.is_kept else "replaced", "about_head": head.explanation}
        original["resolution"] = self.teacher.builder.cut[RESOLUTION]
        return super().findings(winner) | {"original": original | {"stays_whole": self.space.stays_whole()}}

    # Finishing.

    def build_network(self, architecture: Architecture) -> nn.Module:
        network, builder = self.repaired(architecture)
        if self.space.is_backbone or self.teacher.head.is_kept:
            _freeze_first_layers(builder)
        return network

    def initial_weights(self, winner: Architecture) -> Mapping[str, Tensor]:
        if winner not in self.scoreboard:
            self.scoreboard.score_all([winner], self.score)
        return self.scoreboard.scores[winner].details

    def finish(self, network: nn.Module, context: Context) -> Distillation:
        return Distillation(network, self.teacher.network, context)


def _centred(logits: Tensor) -> Tensor:
    """Take out what all of a picture's logits share, which changes no answer."""
    return logits - logits.mean(1, keepdim=True)


def _freeze_first_layers(builder: Builder) -> None:
    """Freeze the layers on the largest feature maps, which cost the most to train and suit any picture."""
    path = builder.trace.path(builder.cut)
    height = path[0].shape[2]
    for step in path[: len(path) // 3]:
        if step.kind == "conv" and step.shape[2] * _FROZEN_STRIDE < height:
            return
        if step.name in builder.layers:
            builder.layers[step.name].requires_grad_(False)
