"""The schema of settings.json. It is closed: only options may hold keys that are not named here."""

from typing import Any

from msgspec import Struct

Json = dict[str, Any]


class _Closed(Struct, forbid_unknown_fields=True):
    pass


class Request(_Closed):
    data: str
    arch: str | Json | None
    time: float | None
    epochs: int | None
    max_macs: int | None
    max_params: int | None
    image_size: tuple[int, int] | None
    augment: list[str] | None
    seed: int
    device: str
    memory: int | None
    method: str
    space: str
    searcher: str | None
    options: Json
    paper: bool
    devices: int | None
    resize: str
    group: str | None
    metric: str | None
    pretrained: str | None
    max_latency: float | None
    runtime: str
    latency_threads: int
    latency_table: str | None
    tensorboard: bool
    parent: str | None
    pick: int | None
    objects: Json  # always empty
    task: str
    model: str | None = None
    weights: str | None = None
    int8: bool | None = None
    no_test: bool = False
    teacher: str | None = None
    unlabelled: str | None = None


class Data(_Closed):
    layout: str
    fingerprint: str
    input_shape: tuple[int, int, int]
    classes: list[str]
    samples: dict[str, int]
    mean: list[float]
    std: list[float]
    metric: str
    unlabelled: str | None = None


class Predictor(_Closed):
    lanes: int
    rates: dict[str, float]
    headroom: float
    scale: float


class Limits(_Closed):
    macs: int | None
    params: int | None
    latency_ms: float | None
    predictor: Predictor | None


class Augmentation(_Closed):
    mirror: bool
    shift: int
    erase: float
    cutout: int
    classic: bool
    vflip: bool = False
    scale: float = 0.0
    rotate: float = 0.0
    colour: float = 0.0
    mixup: float = 0.0


class Recipe(_Closed):
    batch_size: int
    steps: int
    augmentation: Augmentation
    label_smoothing: float
    optimizer: str
    schedule: str
    rate: float
    final_rate: float
    filter_rate: float
    momentum: float
    weight_decay: float
    max_grad_norm: float | None
    calibration: int
    rounds: int


class Runtime(_Closed):
    device: str
    precision: str
    threads: int
    kernels: str
    deterministic: bool
    processes: int


class MemoryPlan(_Closed):
    micro_batch: int
    recompute: bool
    peak: int
    budget: int


class Pretrained(_Closed):
    source: str
    licence: str
    sha256: str


class Tried(Struct):
    start: str
    resolution: int
    end: str
    is_pruned: bool
    precision: str
    rate: float
    picked: bool
    probe_accuracy: float | None = None
    probe_error: float | None = None
    trial_accuracy: float | None = None
    trial_loss: float | None = None
    epochs: float | None = None
    macs: int | None = None
    params: int | None = None
    latency_ms: float | None = None


class Selection(Struct):
    """What the method auto tried and chose. result.json has it too."""

    tried: list[Tried]
    reasons: list[str]
    teacher: Pretrained | None
    weights: list[Pretrained]
    lacking: list[str]


class Settings(_Closed):
    format: int
    request: Request
    data: Data
    method: str
    space: str
    scores: str
    limits: Limits
    seconds: float | None
    reserve: float
    recipe: Recipe
    runtime: Runtime
    memory: MemoryPlan
    notes: list[str]
    warnings: list[str]
    architectures: list[Json]
    options: Json
    space_options: Json
    pretrained: Pretrained | None
    stage_memory: list[MemoryPlan]
    versions: dict[str, str]
    int8: bool | None = False
    joins_validation: bool = False
    selection: Selection | None = None
