"""What each stored file holds, and its format number.

The classes only validate: a reader gets plain dicts and lists. A field with a default may be missing from a file. Keys
that are not named here are kept, so a method, a task or an export format can add its own.
"""

from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct

from netcarve.storage.numbers import (
    Amount,
    Classes,
    Count,
    Fraction,
    InputShape,
    Milliseconds,
    PositiveAmount,
    PositiveCount,
    Side,
    Threads,
)
from netcarve.storage.settings_schema import ClassNames, Json, LabelKind, Pretrained, Selection, Settings

Interval = tuple[float, float]
Precision = Literal["fp32", "int8"]
BlockSize = Annotated[int, Meta(ge=1, le=2**31)]
BlockInputs = Annotated[int, Meta(ge=0, le=2**31)]


class Architecture(Struct):
    """A run adds its "space" and the fields of `FoundOn`. Their forms are open, since `Architecture.save` takes any."""

    choices: Json
    input_shape: list[Side | None] | Side | str | Json | None = None
    classes: Classes | list[Any] | str | Json | None = None


class FoundOn(Struct):
    """The data that a run's architecture was found on."""

    input_shape: InputShape
    classes: Classes


class Accuracy(Struct):
    validation: Fraction | None
    test: Fraction | None


class FrontPoint(Struct):
    id: Count
    architecture: Json
    params: Count
    macs: Count
    picked: bool
    estimated_accuracy: Fraction | None
    supernet_accuracy: Amount | None = None
    score: float | None = None
    latency_ms: Amount | None = None


class Original(Struct):
    """The network that a run's model was cut from."""

    head: Literal["kept", "replaced"]
    about_head: str
    resolution: PositiveCount
    stays_whole: dict[str, str]
    params: Count
    macs: Count
    latency_ms: Amount | None
    accuracy: Accuracy
    balanced_accuracy: Accuracy


class WithoutCopies(Struct):
    """The figures for the pictures of a split that have no near-duplicate in training. None if there are none."""

    samples: Count
    accuracy: float | None
    accuracy_interval: Interval | None
    balanced_accuracy: float | None
    balanced_accuracy_interval: Interval | None


class Result(Struct):
    method: str
    space: str
    pretrained: Pretrained | None
    metric: str
    trained: bool
    architecture: Json
    params: Count
    macs: Count
    latency_ms: Amount | None
    accuracy: Accuracy
    seconds: Amount
    epochs: Amount
    classes: ClassNames
    samples: dict[str, Count]
    front: list[FrontPoint]
    warnings: list[str]
    latency_runtime: str | None = None
    latency_threads: Threads | None = None
    predicted_latency_ms: Amount | None = None
    accuracy_interval: dict[str, Interval | None] | None = None  # by split, as are the next five
    balanced_accuracy: dict[str, float | None] | None = None
    balanced_accuracy_interval: dict[str, Interval | None] | None = None
    recall: dict[str, list[float | None] | None] | None = None
    largest_class_accuracy: dict[str, float | None] | None = None
    without_copies: dict[str, WithoutCopies | None] | None = None
    original: Original | None = None
    precision: Precision = "fp32"  # of model.onnx
    typical_latency_ms: Amount | None = None
    trained_on_validation: bool = False  # if so, the validation figures are from before that
    selection: Selection | None = None
    task: LabelKind = "classes"
    target: Literal["litert", "micro"] | None = None
    flash_bytes: Count | None = None  # of model.tflite
    ram_bytes: Count | None = None  # its tensor arena


class Resize(Struct):
    mode: str
    pixel_range: tuple[float, float] | None = None
    colour_profiles: bool = False

    def __post_init__(self) -> None:
        if self.pixel_range and not self.pixel_range[0] < self.pixel_range[1]:
            raise ValueError("white is not above black")


class ExportedFile(Struct):
    file: str
    bytes: Count
    latency_ms: Amount
    difference: float | None = None
    threads: Threads = 1
    typical_latency_ms: Amount | None = None
    precision: Precision = "fp32"
    sha256: str | None = None


class QuantisedFile(ExportedFile, kw_only=True):
    accuracy: Fraction
    float_accuracy: Fraction
    split: str
    samples: Count
    float_latency_ms: Amount | None = None


class LiteRtTensor(Struct):
    shape: list[PositiveCount]
    type: Literal["float32", "int8"]
    scale: PositiveAmount | None = None
    zero_point: int | None = None


class LiteRtFile(ExportedFile, kw_only=True):
    operations: list[str]
    input: LiteRtTensor
    output: LiteRtTensor
    arena_bytes: Count | None = None
    accuracy: Fraction | None = None  # with the next three, if `netcarve export` has measured it
    float_accuracy: Fraction | None = None
    split: str = ""
    samples: Count = 0


class RecallRule(Struct):
    """A class is the answer, or a tag is given, from this probability on."""

    threshold: Fraction
    recall: Fraction
    confidence: Fraction
    source: str  # of the scores that it was fitted to


class UnknownRule(Struct):
    """A picture is unknown below this familiarity, which `share` of the familiar pictures are."""

    threshold: float
    share: Fraction
    similarity_weight: float
    score_weight: float
    score_cap: float
    source: str
    sha256: str  # of familiar.npz


class Decision(Struct):
    temperature: PositiveAmount | None = None
    recall: dict[str, RecallRule] = {}
    unknown: UnknownRule | None = None


class Model(Struct):
    classes: ClassNames
    input_shape: InputShape
    resize: Resize
    scores: Literal["logits", "lengths", "tags", "values"]
    pretrained: Pretrained | None
    form: Literal["code", "program"]
    weights_sha256: str | None = None  # of model.safetensors or, for a program, of model.pt2
    onnx: ExportedFile | None = None
    int8: QuantisedFile | None = None
    litert: LiteRtFile | None = None
    c: LiteRtFile | None = None
    web: ExportedFile | None = None
    decision: Decision | None = None

    def __post_init__(self) -> None:
        if self.decision and not set(self.decision.recall) <= set(self.classes):
            raise ValueError("a threshold is for a class that the model lacks")


class GraphLayer(Struct):
    type: str
    arguments: Json


class GraphTensor(Struct):
    shape: list[Count]
    type: str
    learnt: bool


class GraphStep(Struct):
    result: str
    arguments: list[Any]
    layer: str | None = None  # a step calls either a layer or a function
    function: str | None = None
    options: Json = {}


class Graph(Struct):
    layers: dict[str, GraphLayer]
    tensors: dict[str, GraphTensor]
    steps: list[GraphStep]
    output: str


class Trial(Struct):
    picked: bool
    score: float | None
    accuracy: Fraction
    architecture: Json = {}
    params: Count | None = None
    macs: Count | None = None
    relative_cost: Amount | None = None


class Verification(Struct):
    """The fields from `tau` on are there once every trial has run."""

    split: str
    trials: list[Trial]
    asked: Json = {}
    samples: Count | None = None
    tau: float | None = None
    tau_interval: Interval | None = None
    gain: float | None = None
    gain_interval: Interval | None = None
    verdict: str | None = None


class Mistake(Struct):
    label: Count
    answer: Count
    probability: Amount
    picture: str  # a data URI


class Member(Struct):
    split: str
    picture: str  # a data URI


class Group(Struct):
    """A group of near-duplicates, with some of its pictures."""

    label: Count
    size: PositiveCount
    members: list[Member]
    name: str | None = None  # its tags or numbers, in place of a class


class Miss(Struct):
    """A picture whose tags or numbers are far from the model's."""

    label: str
    answer: str
    picture: str  # a data URI


class Reliability(Struct):
    split: str
    error: Fraction
    bins: list[tuple[Fraction, Fraction, Count]]  # a mean probability, the share that came true, and of how many


class Curve(Struct):
    """Precision against recall, for one class."""

    name: str
    source: str  # the pictures that it was measured on
    points: list[tuple[Fraction, Fraction]]  # each a recall and its precision
    chosen: tuple[Fraction, Fraction] | None = None  # by a threshold


class Diagnosis(Struct):
    split: str
    samples: Count
    confusion: list[tuple[Count, Count, Count]]  # a label, an answer, and how often they met
    mistakes: list[Mistake]
    groups: list[Group] = []
    reliability: Reliability | None = None
    curve: Curve | None = None
    misses: list[Miss] = []
    scatter: list[tuple[float, float]] = []  # labels and answers, of a regression's first number


class Suspect(Struct):
    file: str
    split: str
    label: str
    suggested: str
    doubt: Fraction
    picture: str | None = None  # a data URI, for the first few


class Suspects(Struct):
    samples: Count
    suspects: list[Suspect]
    warnings: list[str]


class Event(Struct):
    """One line of events.jsonl. Its other fields depend on the event."""

    event: str
    seconds: Amount


class KitRow(Struct):
    blocks: list[tuple[str, BlockSize, BlockSize, BlockSize, BlockSize, BlockInputs, BlockSize]]
    whole: bool


class LatencyKit(Struct):
    threads: Threads
    rows: list[KitRow]


class LatencyRow(KitRow):
    ms: Milliseconds


class LatencyTable(Struct):
    machine: str
    runtime: str
    threads: Threads
    rows: list[LatencyRow]


class Measurement(Struct):
    ms: Milliseconds


class FileKind(NamedTuple):
    """A kind of stored file, with its newest format and the schema of that."""

    name: str
    format: int
    schema: type
    indent: int | None = 2  # None where indenting would give each of many numbers its own line
    has_checksum: bool = False  # whether `write` adds a "sha256" of the content. A file without one is still read.


SETTINGS = FileKind("settings", 2, Settings)
RESULT = FileKind("result", 1, Result)
ARCHITECTURE = FileKind("architecture", 1, Architecture)
MODEL = FileKind("model", 1, Model)  # model.json, and the metadata of the files beside it
GRAPH = FileKind("graph", 1, Graph, has_checksum=True)
VERIFICATION = FileKind("verification", 1, Verification)
DIAGNOSIS = FileKind("diagnosis", 1, Diagnosis, indent=None)
SUSPECTS = FileKind("suspects", 1, Suspects, indent=None)
EVENT = FileKind("event", 1, Event)
LATENCY_KIT = FileKind("latency kit", 1, LatencyKit, indent=None)
# The kit's script repeats this number.
LATENCY_TABLE = FileKind("latency table", 1, LatencyTable, indent=None, has_checksum=True)
MEASUREMENT = FileKind("measurement", 1, Measurement, has_checksum=True)  # of one network's latency, in the cache
CHECKPOINT = FileKind("checkpoint", 1, dict)  # the envelope around any state that the engine saves
RUN_STATE = FileKind("run state", 2, dict)  # what a run puts in that envelope
