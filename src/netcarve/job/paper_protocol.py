"""How `netcarve pdarts` splits and normalises its data, as the authors' scripts do, and where it departs from them."""

import numpy as np

from netcarve.data.dataset import Dataset, Source
from netcarve.data.splits import relabel
from netcarve.errors import InputError
from netcarve.job.request import Request
from netcarve.job.settings import Settings

_CIFAR_STATISTICS = {
    10: ([0.49139968, 0.48215827, 0.44653124], [0.24703233, 0.24348505, 0.26158768]),
    100: ([0.5071, 0.4867, 0.4408], [0.2675, 0.2565, 0.2761]),
}


def split(source: Source, request: Request) -> Dataset:
    """Split the training pictures in their stored order: the first train the weights, and the rest the logits."""
    if "train" not in source.parts:
        raise InputError(f"{request.data} has no training pictures. Put CIFAR's data_batch files, or train, there.")
    warnings = list(source.warnings)
    classes = _classes(source, request)
    whole = relabel(source, "train", classes, warnings)
    is_search = request.arch is None
    cut = int(request.options["train_portion"] * len(whole))
    if cut < 2 or (is_search and len(whole) - cut < 2):
        raise InputError(f"--train_portion leaves {cut} and {len(whole) - cut} pictures. Each part needs two or more.")
    order = np.arange(len(whole))
    is_sorted_by_class = len(whole) > 2 * len(classes) and (np.diff(whole.labels) >= 0).all()
    if cut < len(whole) and is_sorted_by_class:
        order = np.random.default_rng(request.seed).permutation(order)
        warnings.append(
            "The pictures are stored by class, so they were shuffled before the split, unlike the authors'."
        )
    if is_search or "test" not in source.parts:
        test = whole.take(slice(0))
    else:
        test = relabel(source, "test", classes, warnings)
    return Dataset(
        whole.take(order[:cut]), whole.take(order[cut:]), test, tuple(classes), tuple(warnings), source=source
    )


def _classes(source: Source, request: Request) -> list[str]:
    names = list(source.parts["train"].names)
    if not source.layout.startswith("CIFAR"):
        return names
    numbers = [str(label) for label in range(request.options["classes"])]
    if set(names) <= set(numbers):
        return numbers
    if len(names) != len(numbers):
        way_out = "Leave out" if len(numbers) == 100 else "Add"
        raise InputError(f"{request.data} has {len(names)} classes, not {len(numbers)}. {way_out} --cifar100.")
    return names


def _is_like_cifar(data: Dataset, request: Request) -> bool:
    return data.shape == (3, 32, 32) and len(data.classes) == request.options["classes"]


def statistics(data: Dataset, request: Request) -> tuple[list[float], list[float]]:
    return _CIFAR_STATISTICS[len(data.classes)] if _is_like_cifar(data, request) else data.statistics()


def departures(data: Dataset, settings: Settings) -> list[str]:
    """Return a note for each way in which the run differs from the authors'."""
    texts = [text for text in settings.options["departures"] if text]
    if not _is_like_cifar(data, settings.request):
        texts.append("the data is not CIFAR, so it is normalised by its own mean and deviation")
    micro_batch = settings.heaviest.micro_batch
    batch_size = settings.recipe.batch_size
    if micro_batch < batch_size:
        why = "to fit the memory" if micro_batch < settings.runtime.share(batch_size) else "on several devices"
        texts.append(f"{why}, batch norm sees {micro_batch} pictures at a time in the heaviest stage")
    return [f"Departure from the authors: {text}." for text in texts]
