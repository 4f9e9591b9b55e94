"""A finished run, and the functions that use its model."""

import html
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from netcarve.data.read_options import Progress, ReadOptions
from netcarve.data.tones import asked_tones
from netcarve.display import summaries
from netcarve.display.progress import showing_loading
from netcarve.errors import InputError
from netcarve.flags import SEARCH_FLAGS, AnyPath, one_of, require_not_empty, whole_number
from netcarve.job import run as stored_run
from netcarve.job.commands.evaluate import evaluate as evaluate_model
from netcarve.job.commands.inspect import inspect as inspect_target
from netcarve.job.commands.inspect_model import inspect_model
from netcarve.job.commands.predict import predict as predict_pictures
from netcarve.job.commands.suspects import find_suspects
from netcarve.job.request import live_objects
from netcarve.safe_text import printable
from netcarve.tasks.catalogue import DEFAULT_TASK, TASKS


class Run(stored_run.Run):
    """A finished run. Opening one runs none of its files. In a notebook it shows its summary.

    Args:
        path: The run folder.

    Attributes:
        model: The trained network, on the CPU and in eval mode: N x C x H x W floats in 0..1 to class scores.
        architecture: The choices that make the network.
        accuracy: The "validation" and the "test" accuracy, from 0 to 1.
        classes: The class names, in the order of the model's scores.
        macs: The multiply-accumulates for one picture.
        params: The number of parameters.
        latency_ms: The measured time for one picture.
        front: The candidates that no other beats in both cost and score. `export_run` takes their ids.
        warnings: The warnings that the run gave.
        path: The run folder.
        result: The whole of result.json.
    """

    def evaluate(self, data: Any, **options: Any) -> dict[str, Any]:
        """Return the model's accuracy on labelled `data`. The keywords are those of `netcarve.evaluate`."""
        return evaluate(self, data, **options)

    def predict(self, pictures: Any, **options: Any) -> list[dict[str, Any]]:
        """Return the class of each of the `pictures`. The keywords are those of `netcarve.predict`."""
        return predict(self, pictures, **options)

    def inspect(self, **options: Any) -> dict[str, Any]:
        """Return the run's result or, with `suspects=True`, its doubtful labels, as `netcarve.inspect` does."""
        return inspect(self, **options)

    def _summary(self) -> str:
        return "\n".join(map(printable, summaries.result(self.result, self.path)))

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(self._summary())}</pre>"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(self._summary())


def path_of(run: AnyPath | Run) -> AnyPath:
    return run.path if isinstance(run, Run) else run


def open_run(run: AnyPath | Run) -> Run:
    """Return a finished run, as `search` returned it.

    Args:
        run: The run folder. A `Run` is returned as it is.
    """
    return run if isinstance(run, Run) else Run(run)


def evaluate(
    run: AnyPath | Run,
    data: Any,
    *,
    split: str | None = None,
    device: Any = "auto",
    task: type | None = None,
    progress: bool = True,
    label: str | int | None = None,
    class_depth: str | int | None = None,
    keep_masks: bool = False,
    near_duplicates: bool | None = None,
) -> dict[str, Any]:
    """Measure a run's model on labelled data.

    Args:
        run: A `Run` or its folder.
        data: Anything that `search` takes. The run's own data is split as the run split it.
        split: "train", "validation", "test" or "all". By default the test split, or all if there is none.
        device: Where the model runs.
        task: The run's task again, if that was a class.
        progress: In a terminal, show a bar while the data loads.
        label: The table's column of classes, as in `search`. By default the run's, if the data has it.
        class_depth: The level of folders that are the classes, as in `search`. By default the run's.
        keep_masks: Take files that look like masks for pictures too.
        near_duplicates: Seek every near-duplicate of a picture that the run trained on, or only exact copies.

    Returns:
        What `netcarve evaluate --json` prints: "accuracy" and "balanced_accuracy", each with a 95% interval, each
        class's "recall", "largest_class_accuracy", "without_copies" (the figures for the pictures that are new to the
        model, if some are not), and "classes", "samples", "split", "checked_for" and "warnings". Tags and numbers
        have their own metrics. If the model has thresholds, the figures obey them, and "rules" says what they do.
    """
    device = SEARCH_FLAGS["device"].stored(device)
    near_duplicates = SEARCH_FLAGS["near_duplicates"].stored(near_duplicates)
    with showing_loading(progress) as on_progress:
        options = read_options(on_progress, label=label, class_depth=class_depth, keep_masks=keep_masks)
        return evaluate_model(open_run(run), data, split, device, task, options, near_duplicates)


def read_options(progress: Progress, pixel_range: Any = None, **flags: Any) -> ReadOptions:
    """Check the flags that say how to read data."""
    ends = SEARCH_FLAGS["pixel_range"].stored(pixel_range)
    checked = {name: SEARCH_FLAGS[name].stored(value) for name, value in flags.items()}
    return ReadOptions(**checked, tones=asked_tones(ends), progress=progress)


def predict(
    run: AnyPath | Run,
    pictures: Any,
    *,
    device: Any = "auto",
    top: int | None = None,
    explain: AnyPath | None = None,
    progress: bool = False,
) -> list[dict[str, Any]]:
    """Give each picture its class, its tags or its numbers. Pictures are resized as those of the run were.

    Args:
        run: A `Run` or its folder.
        pictures: A file, a folder, a Pillow image, an array or a tensor, or a list of any of those. An array holds
            one picture or a stack of them, with channels first or last, in 0..1 or 0..255. For a gray model,
            N x H x W is a stack.
        device: Where the model runs.
        top: Also list so many of the likeliest classes, as "top".
        explain: A folder to draw each picture's heat map into. Its path is "heat_map".
        progress: In a terminal, show a bar while heat maps are drawn.

    Returns:
        The rows that `netcarve predict --json` prints. Each has the picture's "file" (None if it is in memory), and
        its "class", "probability" and every class's "probabilities". For tags it has "labels" and "probabilities",
        and for numbers "values".

    Raises:
        UnreadablePictures: Some files cannot be read. The error's `rows` are the answers for the others.
    """
    require_not_empty(explain, "--explain")
    top = None if top is None else whole_number(top, "--top", 1)
    folder = None if explain is None else Path(os.path.expanduser(explain))
    with showing_loading(progress) as on_progress:
        return predict_pictures(
            open_run(run), pictures, SEARCH_FLAGS["device"].stored(device), top, folder, on_progress
        )


def inspect(
    data_or_run: Any,
    *,
    group: str | None = None,
    progress: bool = True,
    model: Any = None,
    weights: AnyPath | None = None,
    image_size: str | int | tuple[int, int] | None = None,
    label: str | int | None = None,
    class_depth: str | int | None = None,
    keep_masks: bool = False,
    pixel_range: str | tuple[float, float] | None = None,
    near_duplicates: bool | None = None,
    split_seed: int | None = None,
    task: str | type | None = None,
    suspects: bool = False,
    data: Any = None,
    device: Any = "auto",
    space: Any = None,
) -> dict[str, Any]:
    """Describe data, a run or an architecture.

    Args:
        data_or_run: Anything that `search` takes as data; a `Run` or its folder; or an `Architecture`, a genotype, or
            the file or name of one.
        group: For data: what keeps the shots of one object on one side of every split, as in `search`.
        progress: In a terminal, show a bar while the data loads.
        model: For data: a trained network, as in `search`. The facts then say under "model" what can be cut from it.
        weights: The weights of `model`.
        image_size: The size of the pictures that `model` takes.
        label: The table's column of classes, as in `search`.
        class_depth: The level of folders that are the classes, as in `search`.
        keep_masks: Take files that look like masks for pictures too.
        pixel_range: Black and white in pictures of more than 8 bits.
        near_duplicates: Seek every near-duplicate, or none. By default, as many as a sample warrants.
        split_seed: Decides the splits that are set aside. By default 0.
        task: For data: "classes", "multilabel" or "regression". With `suspects`: the run's task, if that was a class.
        suspects: For a run: list the pictures whose labels are likely to be wrong. This trains a few models, once.
        data: With `suspects`: the run's data, if that has moved or was a Python object.
        device: With `suspects`: where to train.
        space: With `suspects`: the run's space again, if that was a Python object. The same goes for `model`.

    Returns:
        What `netcarve inspect --json` prints. Its "kind" is "data", "run", "architecture" or "suspects".
    """
    if suspects:
        objects = live_objects(space=space, task=task, model=model)
        with showing_loading(progress) as on_progress:
            return find_suspects(
                open_run(data_or_run), data, SEARCH_FLAGS["device"].stored(device), objects, on_progress
            )
    if data is not None:
        raise InputError("--data is for --suspects. Add that, or give the data itself to inspect.")
    kind = one_of(DEFAULT_TASK if task is None else task, "--task", list(TASKS))
    seed = SEARCH_FLAGS["split_seed"].stored(split_seed) or 0
    near_duplicates = SEARCH_FLAGS["near_duplicates"].stored(near_duplicates)
    with showing_loading(progress) as on_progress:
        options = read_options(
            on_progress, pixel_range, group=group, label=label, class_depth=class_depth, keep_masks=keep_masks
        )
        options = replace(options, label_kind=None if kind == DEFAULT_TASK else kind)
        facts = inspect_target(data_or_run, options, seed, near_duplicates)
    if model is None and weights is None and image_size is None:
        return facts
    weights_path = SEARCH_FLAGS["weights"].stored(weights)
    return facts | {"model": inspect_model(facts, model, weights_path, SEARCH_FLAGS["image_size"].stored(image_size))}
