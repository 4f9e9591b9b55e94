"""The schema of settings.json. It is closed: only options may hold keys that are not named here."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from netcarve.storage.numbers import Amount, Count, InputShape, PositiveAmount, PositiveCount, Side, Threads

Json = dict[str, Any]
LabelKind = Literal["classes", "multilabel", "regression"]
ClassNames = Annotated[list[str], Meta(min_length=1)]


class _Closed(Struct, forbid_unknown_fields=True):
    pass


class Request(_Closed):
    data: str
    arch: str | Json | None
    time: PositiveAmount | None
    epochs: PositiveCount | None
    max_macs: Count | None
    max_params: Count | None
    image_size: tuple[Side, Side] | None
    augment: list[str] | None
    seed: Count
    device: str
    memory: Count | None
    method: str
    space: str
    searcher: str | None
    options: Json
    paper: bool
    devices: Threads | None
    resize: str
    group: str | None
    metric: str | None
    pretrained: str | None
    max_latency: Amount | None
    runtime: str
    latency_threads: Threads
    latency_table: str | None
    tensorboard: bool
    parent: str | None
    pick: Count | None
    objects: Json  # always empty
    task: str
    model: str | None = None
    weights: str | None = None
    int8: bool | None = None
    no_test: bool = False
    teacher: str | None = None
    unlabelled: str | None = None
    label: str | None = None
    class_depth: str | None = None
    keep_masks: bool = False
    pixel_range: tuple[float, float] | None = None
    near_duplicates: bool | None = None
    split_seed: Count | None = None
    updates: str | None = None
    target: Literal["litert", "micro"] | None = None
    max_ram: PositiveCount | None = None
    max_flash: PositiveCount | None = None


class Data(_Closed):
    layout: str
    fingerprint: str
    input_shape: InputShape
    classes: ClassNames
    samples: dict[str, Count]
    mean: list[float]
    std: list[PositiveAmount]
    metric: str
    unlabelled: str | None = None
    rules: PositiveCount = 1
    pixel_range: tuple[float, float] | None = None
    has_copies: bool = False
    description: list[tuple[str, str]] = []
    label_kind: LabelKind = "classes"
    target_mean: list[float] = []
    target_std: list[PositiveAmount] = []


class Predictor(_Closed):
    lanes: PositiveCount
    rates: dict[str, Amount]
    headroom: PositiveAmount
    scale: Amount


class Limits(_Closed):
    macs: Count | None
    params: Count | None
    latency_ms: Amount | None
    predictor: Predictor | None
    ram: PositiveCount | None = None
    flash: PositiveCount | None = None
    footprint_scales: tuple[PositiveAmount, PositiveAmount] = (1, 1)


class Augmentation(_Closed):
    mirror: bool
    shift: Count
    erase: Amount
    cutout: Count
    classic: bool
    vflip: bool = False
    scale: Amount = 0.0
    rotate: Amount = 0.0
    colour: Amount = 0.0
    mixup: Amount = 0.0


class Recipe(_Closed):
    batch_size: PositiveCount
    steps: Count
    augmentation: Augmentation
    label_smoothing: Amount
    optimizer: str
    schedule: str
    rate: Amount
    final_rate: Amount
    filter_rate: Amount
    momentum: Amount
    weight_decay: Amount
    max_grad_norm: Amount | None
    calibration: Count
    rounds: PositiveCount


class Runtime(_Closed):
    device: str
    precision: str
    threads: Threads
    kernels: str
    deterministic: bool
    processes: Threads
    contiguous: bool = False
    pytorch_products: bool = False


class MemoryPlan(_Closed):
    micro_batch: PositiveCount
    recompute: bool
    peak: Count
    budget: int


class Pretrained(_Closed):
    source: str
    licence: str
    sha256: str


class Tried(Struct):
    start: str
    resolution: PositiveCount
    end: str
    is_pruned: bool
    precision: str
    rate: Amount
    picked: bool
    probe_accuracy: float | None = None
    probe_error: float | None = None
    trial_accuracy: float | None = None
    trial_loss: float | None = None
    epochs: Amount | None = None
    macs: Count | None = None
    params: Count | None = None
    latency_ms: Amount | None = None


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
    seconds: Amount | None
    reserve: Amount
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
