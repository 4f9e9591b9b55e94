"""Compares whole candidates on the user's pictures, and sets up the winner.

1. Survey: one backbone at a low resolution shows which augmentations suit the pictures.
2. Probes: the candidates within the limits are scored on their frozen features, the likeliest first.
3. Checks: the best one's latency is measured, and if it is in int8, the harm of that.
4. Trials: if there is time, or if a network from scratch has a chance, the best few train briefly.
5. A teacher is tried, and kept if it classifies the pictures better than the best backbone's features do.
6. For a microcontroller, the winner gets its own input: its resolution or, from scratch, what further trials choose.
"""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from netcarve.engine import processes
from netcarve.engine.runtime import Runtime
from netcarve.errors import InputError
from netcarve.methods.auto import portfolio, recipes, record
from netcarve.methods.auto.allowance import Allowance
from netcarve.methods.auto.backbone import Backbone
from netcarve.methods.auto.candidate import SCRATCH, Candidate, Choice, FineTuning, UserChoices
from netcarve.methods.auto.checks import Checks, Timers
from netcarve.methods.auto.inputs import InputTrials
from netcarve.methods.auto.lessons import TESTED_PICTURES, TeacherPass, Verdict
from netcarve.methods.auto.memo import Memo
from netcarve.methods.auto.probes import Probes
from netcarve.methods.auto.survey import prefers_own_statistics, survey
from netcarve.methods.auto.teacher import Teacher
from netcarve.methods.auto.trials import Trials
from netcarve.models.cuts.labels import RESOLUTION
from netcarve.models.cuts.space import resized
from netcarve.models.elastic.space import ElasticSpace
from netcarve.training.context import Context
from netcarve.training.precision import Arithmetic, family_of, fastest_arithmetic
from netcarve.training.teaching import Lessons

_CLOSE = 0.4  # a rival gets a trial if the predicted logarithms of the errors differ by less than this
_RATES = (0.5, 2.0)
_AMPLE_RAM = 10**9


class Selection:
    """Its state is what a checkpoint holds until the winner is known.

    Args:
        context: It must have a pool, which is normalised by the pictures' own statistics.
        asked: What the user has settled.
        backbones: Those to try, the likeliest winner first.
        scratch: The space of networks with random weights, if one may win.
        teacher: The teacher to try, if any.
        timers: They measure latency, if that is limited on this machine.
        tested_pictures: How many the finished model will be measured on.
    """

    phase = "select"
    step = 0

    def __init__(
        self,
        context: Context,
        asked: UserChoices,
        backbones: list[Backbone],
        scratch: ElasticSpace | None,
        teacher: Teacher | None,
        timers: Timers,
        tested_pictures: int = 0,
    ) -> None:
        self.context = context
        self.asked = asked
        self.backbones = backbones
        self.scratch = scratch
        self.teacher = teacher
        self.tested_pictures = tested_pictures
        self.memo = Memo(context.supervisor)
        self.checks = Checks(timers, asked, self.memo)

    def run(self) -> Choice:
        self.context.supervisor.emit("phase", phase=self.phase)
        choice = self._with_backbones() if self.backbones else self._without_backbones()
        if choice.fine_tuning and self.backbones[0].space.resizes_outside:
            shape = self.backbones[0].space.shapes.input_shape
            return replace(choice, input_shape=(shape[0], *resized(shape, choice.winner.resolution)))
        if not choice.fine_tuning and self.scratch and self.scratch.limits.is_micro:
            chosen = InputTrials(self.scratch, self.context, self.asked, self.memo).run()
            choice.record["reasons"].append(chosen.reason)
            return replace(choice, input_shape=chosen.shape)
        return choice

    def _with_backbones(self) -> Choice:
        for backbone in self.backbones:
            backbone.runtime = self._fastest_runtime(backbone.space.pretrained.module)
        first = self.backbones[0]
        if not first.space.pretrained.mean:
            by_own_statistics = self.memo.cached("normalisation", lambda: prefers_own_statistics(first))
            for backbone in self.backbones:
                backbone.normalise(by_own_statistics)
        evidence, speed = self.memo.cached("survey", lambda: survey(first))
        usual_work = first.work(Candidate(first.source, first.space.whole[RESOLUTION]))
        allowance = Allowance(self.asked, self.context, speed, usual_work, self.tested_pictures)
        self.checks.calibrate(self.backbones)
        probes = Probes(self.backbones, self.context, self.asked, allowance, self.memo)
        probes.run()
        trials = Trials(probes, self._scratch_for_trial(), evidence)
        contenders = self._contenders(probes, trials)
        winner = trials.winner(contenders) if len(contenders) > 1 else contenders[0]

        pretrained = [candidate for candidate in (winner, *contenders) if candidate.start != SCRATCH]
        features_to_beat = probes.features(pretrained[0], TESTED_PICTURES) if pretrained else None
        verdict, lessons = self._consult_teacher(features_to_beat)
        fine_tuning = None
        if winner.start != SCRATCH:
            fine_tuning = processes.team().first(lambda: self._fine_tuning(winner, probes, trials))
        findings = record.Findings(winner, evidence, verdict, lessons, probes, trials.board, self.checks)
        return Choice(winner, fine_tuning, lessons, record.record(findings, fine_tuning))

    def _scratch_for_trial(self) -> ElasticSpace | None:
        """A trial gets the pool's pictures as they are, which need not fit the RAM. A winner gets smaller ones."""
        space = self.scratch
        if space is None or not space.limits.ram:
            return space
        return ElasticSpace(space.shapes, space.limits.but(ram=_AMPLE_RAM))

    def _fastest_runtime(self, network: nn.Module) -> Runtime:
        runtime = self.context.runtime
        family = family_of(network)
        stored: Any = self.memo.cached(f"arithmetic of {family}", lambda: tuple(fastest_arithmetic(runtime, family)))
        return Arithmetic(*stored).applied_to(runtime)

    def _without_backbones(self) -> Choice:
        """There is at most a teacher to try."""
        verdict, lessons = self._consult_teacher(None)
        findings = record.Findings(self._from_scratch(), {}, verdict, lessons)
        return Choice(findings.winner, None, lessons, record.record(findings, None))

    def _from_scratch(self) -> Candidate:
        if self.scratch is None:
            raise InputError("No cut of the backbone measures within the limit. Raise it, or leave out --pretrained.")
        return Candidate(SCRATCH, round(self.scratch.shapes.side), precision=self.asked.precisions[0])

    def _contenders(self, probes: Probes, trials: Trials) -> list[Candidate]:
        """Return the candidate with the best probe, and then those that are worth a trial against it."""
        best = self.checks.best(probes)
        if best is None:
            return [self._from_scratch()]
        rivals: list[Candidate] = []
        if trials.can_afford(best) and not self.asked.architecture:
            rivals += [*self._close_rivals(best, probes), *(replace(best, rate=rate) for rate in _RATES)]
        macs = probes.backbones[best.start].space.cost(probes.architecture(best)).macs
        if trials.scratch and portfolio.scratch_has_a_chance(macs, len(probes.pool.labelled)):
            rivals.append(self._from_scratch())
        return [best, *rivals]

    def _close_rivals(self, best: Candidate, probes: Probes) -> list[Candidate]:
        """Return the best candidate of the other length, and that of another backbone, if their probes came close."""

        def is_close(other: Candidate) -> bool:
            return probes.score(other).value > probes.score(best).value - _CLOSE

        def has_other_length(other: Candidate) -> bool:
            return other.is_short != best.is_short and is_close(other)

        def has_other_backbone(other: Candidate) -> bool:
            return other.is_short == best.is_short and other.start != best.start and is_close(other)

        rivals = (self.checks.best(probes, among) for among in (has_other_length, has_other_backbone))
        return [rival for rival in rivals if rival]

    def _consult_teacher(self, features_to_beat: Tensor | None) -> tuple[Verdict | None, Lessons | None]:
        if self.teacher is None:
            return None, None
        self.context.supervisor.emit("phase", phase="teacher")
        context = replace(self.context, runtime=self._fastest_runtime(self.teacher.network))
        return TeacherPass(self.teacher, context, self.asked, self.memo).run(features_to_beat)

    def _fine_tuning(self, winner: Candidate, probes: Probes, trials: Trials) -> FineTuning:
        backbone = probes.backbones[winner.start]
        features = probes.features(winner, probes.head_pictures(winner))
        network, _ = probes.with_head(winner, features, probes.pool.train)
        pace = probes.pace(winner)
        recipe = trials.recipe(winner, pace.epochs)
        batch_size = min(probes.pool.train_count, recipe.batch_size * max(1, self.context.runtime.processes // 2))
        pictures = len(probes.pool.labelled) + len(probes.pool.unlabelled)
        samples = pace.epochs * len(probes.pool.labelled)
        rounds = recipes.rounds(winner, samples / pictures, samples / batch_size)
        return FineTuning(
            architecture=probes.architecture(winner),
            weights={name: tensor.cpu() for name, tensor in network.state_dict().items()},
            mean=backbone.mean,
            std=backbone.std,
            recipe=replace(recipe, batch_size=batch_size, rounds=rounds),
            frozen_stages=pace.frozen_stages,
            dropout=recipes.dropout(pace.epochs, pictures),
            runtime=backbone.runtime,
            training_seconds=pace.seconds,
            inference_seconds=probes.score(winner).details["seconds"],
            limits=backbone.limits(winner.precision),
            front=record.front(winner, probes),
        )

    def state_dict(self) -> dict[str, Any]:
        return {"results": self.memo.results}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.memo.results = saved["results"]
