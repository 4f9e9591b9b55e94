"""What the method auto settles before the pictures are decoded: what it may try, for how long, and at what size."""

import math
from dataclasses import dataclass, field

from netcarve.data.dataset import Shape
from netcarve.data.read_options import DataPreview
from netcarve.engine import host
from netcarve.errors import InputError
from netcarve.methods.auto.portfolio import MEMBERS, SIDES
from netcarve.methods.plan import Problem
from netcarve.methods.transfer.budget import macs_a_second
from netcarve.methods.transfer.probe import fitting_bytes
from netcarve.models.pretrained import hub
from netcarve.models.pretrained.backbone import weights_file
from netcarve.models.pretrained.sources import DEFAULT_TEACHER
from netcarve.units import format_bytes, format_count

ANY = "auto"  # as the value of --pretrained or --teacher
MANY_PICTURES = 20_000  # with these, a small network learns more from scratch than it would bring along
_LEAST_SECONDS = 20
_LEAST_SIDE = 16  # of the pictures
_LEAST_MACS = 4_000_000  # below this, too little of any backbone is left
_LEAST_PARAMS = 150_000
_LEAST_RAM = 50_000
_SMALL_NETWORK_MACS = 50_000_000
_TWO_CORES = 36e9  # as `macs_a_second` has them
_TEACHER_SECONDS = 240  # in a shorter run, training gains more from the time
_TEACHER_PARAMS = 22_000_000
_BYTES_PER_PARAM = 40  # of a backbone, over the copies that a selection and a training keep
_TRAINING_BYTES = 380_000_000
_HEAD_INPUTS = 1280
_SURELY_TOO_MUCH = 1.15  # times the budget, for an estimate of the memory
_NEARLY_SQUARE = 1.5
_INT8_HOPE = 3  # times as fast as floats, at best


@dataclass
class AutoPlan:
    """What a selection may try. A run stores it as its options.

    Attributes:
        backbones: Where the weights are of each backbone to try, the likeliest winner first.
        scratch: Whether a network with random weights may win.
        teacher: Where a teacher's weights are, if one is to be tried.
        seconds: The length of the whole command, or None under --epochs.
        lacking: The weights that would have been tried, had they been at hand.
        reason: Why no backbone is tried, if none is.
        searches_input: Whether the resolution and the colour of the input are chosen too, for a microcontroller.
        about_colour: Why the backbones get colour or gray, once that has been chosen.
        notes: Sentences that explain these choices to the user.
    """

    backbones: list[str] = field(default_factory=list)
    scratch: bool = True
    teacher: str | None = None
    seconds: float | None = None
    lacking: list[str] = field(default_factory=list)
    reason: str = ""
    searches_input: bool = False
    about_colour: str = ""
    notes: list[str] = field(default_factory=list)

    @property
    def has_trials(self) -> bool:
        return bool(self.backbones or self.teacher or self.searches_input)


def make_plan(
    problem: Problem, preview: DataPreview, pretrained: str | None, teacher: str | None, has_unlabelled: bool
) -> AutoPlan:
    """Find the weights to try. What the user has named must be at hand, and the rest may be missing.

    Args:
        problem: Its space is the elastic one.
        preview: The training pictures.
        pretrained: A backbone's source, None for none, or `ANY` for the portfolio's backbones and scratch.
            The word "default", which `pretrained=True` becomes, stands for those backbones without scratch.
        teacher: A teacher, `ANY`, or None for none.
        has_unlabelled: Whether there are pictures for a teacher to label. Without them, `ANY` means no teacher.
    """
    plan = AutoPlan(scratch=pretrained in (ANY, None), seconds=problem.time, searches_input=problem.limits.is_micro)
    seconds = problem.time or _seconds_for(problem)
    effort = seconds * macs_a_second(problem.runtime) / _TWO_CORES  # the seconds in which two cores would do as much
    fetcher = _Fetcher()
    if pretrained is None:
        plan.reason = "--pretrained none asks for that."
    elif pretrained == ANY and (reason := _why_no_backbone(problem, preview)):
        plan.reason = reason
    elif "/" in pretrained or "\\" in pretrained:
        weights_file(pretrained)
        _require_memory(problem, pretrained)
        plan.backbones = [pretrained]
    else:
        plan.backbones = _members_at_hand(problem, effort, fetcher)
        if not (plan.backbones or plan.scratch):
            raise fetcher.errors[0] if fetcher.errors else InputError("No backbone fits in this memory. Allow more.")
        if not plan.backbones:
            plan.reason = "No pretrained weights could be had." if fetcher.lacking else "--memory is too small for any."

    if teacher not in (ANY, None):
        weights_file(str(teacher))
        plan.teacher = teacher
    elif teacher and has_unlabelled and plan.backbones and _is_worth_a_teacher(problem, effort):
        plan.teacher = DEFAULT_TEACHER if fetcher.fetch(DEFAULT_TEACHER) else None
    if plan.teacher and preview.channels not in (1, 3):
        raise InputError(f"A teacher takes gray or RGB pictures, not {preview.channels} channels. Give --teacher none.")

    plan.lacking = fetcher.lacking
    if fetcher.errors:
        plan.notes.append(f"Going without {' and '.join(fetcher.lacking)}. {fetcher.errors[0]}")
    if plan.has_trials and not (problem.time or problem.epochs):
        plan.seconds = seconds
    return plan


def _seconds_for(problem: Problem) -> float:
    """Return the default budget or, under --epochs, about how long the run will take. This depends on no timing."""
    if problem.epochs:
        return problem.epochs * problem.pictures * 10**9 / macs_a_second(problem.runtime)
    return 60.0 * min(max(round(math.sqrt(problem.pictures) / 12), 1), 10)


def _room_in_macs(problem: Problem) -> float:
    """Return roughly how many multiply-accumulates the limits allow."""
    limits = problem.limits
    if not limits.latency_ms:
        return limits.macs or math.inf
    try:
        return problem.space(limits).cost(problem.typical_architecture(limits.but(params=None))).macs
    except InputError:
        return 0


def _why_no_backbone(problem: Problem, preview: DataPreview) -> str:
    """Return why no trial of a backbone could repay its time, or nothing if one could."""
    macs = _room_in_macs(problem)
    if preview.channels not in (1, 3):
        return f"Pretrained networks know gray and RGB pictures, and these have {preview.channels} channels."
    if min(problem.image_size or preview.sizes["median"]) < _LEAST_SIDE:
        return f"Pretrained networks need pictures of at least {_LEAST_SIDE} pixels a side."
    if problem.time and problem.time < _LEAST_SECONDS:
        return f"Trying pretrained weights needs --time {_LEAST_SECONDS}s or more."
    limits = problem.limits
    weights = min(limits.params or math.inf, limits.flash or math.inf)
    if macs < _LEAST_MACS or weights < _LEAST_PARAMS or (limits.ram or math.inf) < _LEAST_RAM:
        return f"Within {problem.limits}, too little of a pretrained network would be left."
    if macs < _SMALL_NETWORK_MACS and problem.pictures >= MANY_PICTURES:
        return f"With {problem.pictures:,} pictures and room for {format_count(macs)} MACs, that does best."
    return ""


def _bytes_needed(problem: Problem, params: int) -> int:
    """Estimate the memory of a run with backbones of so many parameters. It is 0 where no budget bounds it."""
    if problem.memory is None or problem.runtime.device != "cpu":  # on a card, the budget is for its memory alone
        return 0
    used = host.resident_memory()
    classes = problem.shapes.classes
    # The pictures stay on disk if they would take more than a quarter of the room.
    pictures = min(problem.pictures * 3 * SIDES[0] ** 2, (problem.memory - used) // 4)
    weights = _BYTES_PER_PARAM * (params + _HEAD_INPUTS * classes)
    return used + pictures + _TRAINING_BYTES + weights + fitting_bytes(classes, problem.pictures)


def _has_memory(problem: Problem, params: int) -> bool:
    return _bytes_needed(problem, params) <= (problem.memory or 0)


def _require_memory(problem: Problem, source: str) -> None:
    """Refuse a backbone that the user has named, if the run would surely outgrow --memory before it could say so."""
    needed = _bytes_needed(problem, MEMBERS[source].params) if source in MEMBERS else 0
    if needed > _SURELY_TOO_MUCH * (problem.memory or 0):
        raise InputError(
            f"A run with {source} needs about {format_bytes(needed)} of memory. Raise --memory, or leave --pretrained "
            "out."
        )


def _members_at_hand(problem: Problem, seconds: float, fetcher: "_Fetcher") -> list[str]:
    """Return the backbones that the time is enough for. Each that cannot be had makes room for the next."""
    members = {name: member for name, member in MEMBERS.items() if member.suits_micro or not problem.limits.is_micro}
    wanted = sum(member.least_seconds <= seconds for member in members.values())
    found: list[str] = []
    for source, member in members.items():
        held = sum(MEMBERS[other].params for other in found) // 4  # a backbone that only waits has few copies
        if len(found) < wanted and _has_memory(problem, held + member.params) and fetcher.fetch(source):
            found.append(source)
    return found


def _is_worth_a_teacher(problem: Problem, seconds: float) -> bool:
    return seconds >= _TEACHER_SECONDS and problem.pictures < MANY_PICTURES and _has_memory(problem, _TEACHER_PARAMS)


class _Fetcher:
    """Fetches weights that a run can do without. Once the Hub has not answered, it is not asked again."""

    def __init__(self) -> None:
        self.lacking: list[str] = []
        self.errors: list[InputError] = []

    def fetch(self, source: str) -> bool:
        is_offline = any(isinstance(error, hub.Unreachable) for error in self.errors)
        try:
            if not is_offline or hub.is_at_hand(source):
                weights_file(source)
                return True
        except InputError as error:
            self.errors.append(error)
        self.lacking.append(source)
        return False


def input_shape(problem: Problem, preview: DataPreview) -> Shape:
    """Return the shape to decode at: the largest that a candidate could use, within the limits and the time."""
    if problem.image_size:
        height, width = problem.image_size
        return preview.channels, height, width
    lightest = min(member.macs for member in MEMBERS.values())
    macs = _room_in_macs(problem) * (_INT8_HOPE if problem.limits.latency_ms else 1.5)
    if problem.time:  # a candidate should get through the pictures at least once
        macs = min(macs, problem.time * macs_a_second(problem.runtime) / problem.pictures)
    useful = SIDES[0] * math.sqrt(macs / lightest)
    side = min((side for side in SIDES if side >= useful and side >= 64), default=SIDES[0])
    height, width = preview.sizes["median"]
    if height * width <= side**2 or max(height, width) > _NEARLY_SQUARE * min(height, width):
        return preview.channels, *preview.shrunk(side**2)
    return preview.channels, side, side  # every stage then halves it exactly
