"""What each stored file holds, and its format number.

The classes only validate: a reader gets plain dicts and lists. A field with a default may be missing from a file. Keys
that are not named here are kept, so a method, a task or an export format can add its own.
"""

from typing import Any, Literal, NamedTuple

from msgspec import Struct

from netcarve.storage.settings_schema import Json, Pretrained, Selection, Settings

Interval = tuple[float, float]
Precision = Literal["fp32", "int8"]


class Architecture(Struct):
    """A run adds "space", "input_shape" and "classes". They are open, since `Architecture.save` takes any field."""

    choices: Json


class Accuracy(Struct):
    validation: float | None
    test: float | None


class FrontPoint(Struct):
    id: int
    architecture: Json
    params: int
    macs: int
    picked: bool
    estimated_accuracy: float | None
    supernet_accuracy: float | None = None
    score: float | None = None
    latency_ms: float | None = None


class Original(Struct):
    """The network that a run's model was cut from."""

    head: Literal["kept", "replaced"]
    about_head: str
    resolution: int
    stays_whole: dict[str, str]
    params: int
    macs: int
    latency_ms: float | None
    accuracy: Accuracy
    balanced_accuracy: Accuracy


class Result(Struct):
    method: str
    space: str
    pretrained: Pretrained | None
    metric: str
    trained: bool
    architecture: Json
    params: int
    macs: int
    latency_ms: float | None
    accuracy: Accuracy
    seconds: float
    epochs: float
    classes: list[str]
    samples: dict[str, int]
    front: list[FrontPoint]
    warnings: list[str]
    latency_runtime: str | None = None
    latency_threads: int | None = None
    predicted_latency_ms: float | None = None
    accuracy_interval: dict[str, Interval | None] | None = None  # by split, as are the next three
    balanced_accuracy: dict[str, float | None] | None = None
    balanced_accuracy_interval: dict[str, Interval | None] | None = None
    recall: dict[str, list[float | None] | None] | None = None
    original: Original | None = None
    precision: Precision = "fp32"  # of model.onnx
    typical_latency_ms: float | None = None
    trained_on_validation: bool = False  # if so, the validation figures are from before that
    selection: Selection | None = None


class Resize(Struct):
    mode: str


class ExportedFile(Struct):
    file: str
    bytes: int
    latency_ms: float
    difference: float | None = None
    threads: int = 1
    typical_latency_ms: float | None = None
    precision: Precision = "fp32"


class QuantisedFile(ExportedFile, kw_only=True):
    accuracy: float
    float_accuracy: float
    split: str
    samples: int
    float_latency_ms: float | None = None


class Model(Struct):
    classes: list[str]
    input_shape: tuple[int, int, int]
    resize: Resize
    scores: str
    pretrained: Pretrained | None
    form: Literal["code", "program"]
    onnx: ExportedFile | None = None
    int8: QuantisedFile | None = None


class GraphLayer(Struct):
    type: str
    arguments: Json


class GraphTensor(Struct):
    shape: list[int]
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
    accuracy: float
    architecture: Json = {}
    params: int | None = None
    macs: int | None = None
    relative_cost: float | None = None


class Verification(Struct):
    """The fields from `tau` on are there once every trial has run."""

    split: str
    trials: list[Trial]
    asked: Json = {}
    samples: int | None = None
    tau: float | None = None
    tau_interval: Interval | None = None
    gain: float | None = None
    gain_interval: Interval | None = None
    verdict: str | None = None


class Mistake(Struct):
    label: int
    answer: int
    probability: float
    picture: str  # a data URI


class Diagnosis(Struct):
    split: str
    samples: int
    confusion: list[tuple[int, int, int]]  # a label, an answer, and how often they met
    mistakes: list[Mistake]


class Event(Struct):
    """One line of events.jsonl. Its other fields depend on the event."""

    event: str
    seconds: float


class KitRow(Struct):
    blocks: list[tuple[str, int, int, int, int, int, int]]
    whole: bool


class LatencyKit(Struct):
    threads: int
    rows: list[KitRow]


class LatencyRow(KitRow):
    ms: float


class LatencyTable(Struct):
    machine: str
    runtime: str
    threads: int
    rows: list[LatencyRow]


class Measurement(Struct):
    ms: float


class FileKind(NamedTuple):
    """A kind of stored file, with its newest format and the schema of that."""

    name: str
    format: int
    schema: type
    indent: int | None = 2  # None where indenting would give each of many numbers its own line


SETTINGS = FileKind("settings", 2, Settings)
RESULT = FileKind("result", 1, Result)
ARCHITECTURE = FileKind("architecture", 1, Architecture)
MODEL = FileKind("model", 1, Model)  # model.json, and the metadata of the files beside it
GRAPH = FileKind("graph", 1, Graph)
VERIFICATION = FileKind("verification", 1, Verification)
DIAGNOSIS = FileKind("diagnosis", 1, Diagnosis, indent=None)
EVENT = FileKind("event", 1, Event)
LATENCY_KIT = FileKind("latency kit", 1, LatencyKit, indent=None)
LATENCY_TABLE = FileKind("latency table", 1, LatencyTable, indent=None)  # the kit's script repeats this number
MEASUREMENT = FileKind("measurement", 1, Measurement)  # of one network's latency, in the cache
CHECKPOINT = FileKind("checkpoint", 1, dict)  # the envelope around any state that the engine saves
RUN_STATE = FileKind("run state", 2, dict)  # what a run puts in that envelope
