"""The true accuracy and size of every architecture of a small space."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from netcarve.bench.sheet import CODE, Sheet
from netcarve.errors import InputError
from netcarve.models import macro, nb201
from netcarve.space import Architecture

Column = dict[Architecture, float]
_SPACES = {"nb201": (nb201.LABELS, nb201.OPERATIONS), "macro": (macro.LABELS, macro.OPERATIONS)}
_VALIDATION, _TEST = ("valid", "validation", "valid_acc_mean"), ("test", "test_acc_mean", "accuracy")


@dataclass(frozen=True, repr=False)
class Table:
    """A benchmark's columns. `macs` and `params` are empty if the file has no such column."""

    space: str | None
    options: dict[str, tuple[Any, ...]]
    validation: Column  # `test` itself, if the file has only that
    test: Column
    macs: Column
    params: Column
    dataset: str | None = None
    codes: dict[str, Architecture] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # what a reader of any result should know


def _identify_space(codes: Sequence[str]) -> tuple[str | None, Sequence[str], Mapping[str, str]]:
    """Return the space that such codes belong to, its labels, and the value for each character."""
    characters = set("".join(codes))
    for space, (labels, operations) in _SPACES.items():
        names = {str(digit): name for digit, name in enumerate(operations)}
        if len(codes[0]) == len(labels) and characters <= set(names):
            return space, labels, names
    return None, [f"choice_{place + 1}" for place in range(len(codes[0]))], {c: c for c in characters}


def _choose_dataset(sheet: Sheet, asked: str | None) -> str | None:
    endings = [f"_{name}" for name in (*_VALIDATION, *_TEST)]
    datasets = list(dict.fromkeys(c.removesuffix(end) for c in sheet.columns for end in endings if c.endswith(end)))
    if asked is None:
        return datasets[0] if datasets and not {*_VALIDATION, *_TEST} & set(sheet.columns) else None
    if asked.lower() not in datasets:
        advice = f"Choose from {', '.join(datasets)}." if datasets else "It names none, so leave --dataset out."
        raise InputError(f"{sheet.path} has no data set {asked!r}. {advice}")
    return asked.lower()


def read_table(path: str | os.PathLike[str], dataset: str | None = None) -> Table:
    """Read a benchmark. `dataset` chooses between, say, cifar10_test and cifar100_test; by default, the first."""
    sheet = Sheet(path)
    dataset = _choose_dataset(sheet, dataset)

    def column(*names: str, shared: bool = False) -> dict[str, float] | None:
        candidates = [f"{dataset}_{name}" if dataset else name for name in names]
        if shared:  # one column may serve every data set
            candidates += names
        return next((sheet.numbers(name) for name in candidates if name in sheet.columns), None)

    validation = column(*_VALIDATION)
    test = column(*_TEST)
    if validation is None and test is None:
        raise sheet.missing_error("accuracies", "Name them valid and test, or DATASET_valid and DATASET_test.")
    notes = ["The codes had lost their leading zeros, which were put back."] if sheet.were_zeros_restored else []
    if not validation:
        notes.append("The table has no validation accuracy, so searches read its test accuracy.")
    elif not test:
        notes.append("The table has no test accuracy, so validation accuracy stands in for it.")
    validation = validation or test or {}
    test = test or validation
    codes = [code for code in validation if code in test]
    if not codes:
        raise InputError(f"No row of {sheet.path} has its accuracies. Fill them in, or choose another --dataset.")
    space, labels, names = _identify_space(codes)
    options = {label: tuple(names[c] for c in sorted(set(seen))) for label, seen in zip(labels, zip(*codes))}
    size = math.prod(map(len, options.values()))
    if len(codes) < size:
        notes.append(f"The table has {len(codes):,} of {size:,} architectures. Searches pass over the others.")
    architectures = {code: Architecture(dict(zip(labels, map(names.get, code)))) for code in codes}
    columns = validation, test, column("macs", "flops", shared=True), column("params", shared=True)
    validations, tests, macs, params = (_by_architecture(numbers or {}, architectures) for numbers in columns)
    return Table(space, options, validations, tests, macs, params, dataset, architectures, notes)


def _by_architecture(numbers: Mapping[str, float], architectures: Mapping[str, Architecture]) -> Column:
    return {architecture: numbers[code] for code, architecture in architectures.items() if code in numbers}


def read_latency(path: str | os.PathLike[str], device: str | None, table: Table) -> Column:
    """Read milliseconds for the architectures of `table`, from a file with a column for each device."""
    sheet = Sheet(path, len(table.options))
    devices = [name for name in sheet.columns if name not in (CODE, "index", "")]
    chosen = devices[0] if device is None and len(devices) == 1 else (device or "").lower()
    if chosen not in devices:
        cause = "does not say which device is meant" if device is None else f"has no device {device!r}"
        raise InputError(f"{sheet.path} {cause}. Give --device as one of its columns: {', '.join(devices)}.")
    latency = _by_architecture(sheet.numbers(chosen), table.codes)
    if not latency:
        raise InputError(f"{sheet.path} has no latency for any code of the table. Give one for the same space.")
    return latency
