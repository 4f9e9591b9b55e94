"""The functions that turn a model into decisions: its thresholds, and whether one run is better than another."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from netcarve.api.run import Run, open_run, read_options
from netcarve.display import decisions
from netcarve.display.progress import showing_loading
from netcarve.display.screens import printer
from netcarve.errors import InputError
from netcarve.flags import SEARCH_FLAGS, AnyPath, require_not_empty
from netcarve.job.commands.calibrate import Wishes
from netcarve.job.commands.calibrate import calibrate as calibrate_run
from netcarve.job.commands.compare import compare as compare_runs
from netcarve.job.request import live_objects


def calibrate(
    run: AnyPath | Run,
    *,
    recall: Mapping[str, float | str] | str | Sequence[str] | None = None,
    unknown: float | str | None = None,
    confidence: float | str = "95%",
    held_out: Any = None,
    reset: bool = False,
    data: Any = None,
    device: Any = "auto",
    progress: bool = True,
    space: Any = None,
    task: type | None = None,
    model: Any = None,
) -> dict[str, Any]:
    """Set the thresholds by which a run's model decides. They go into its model folder, and `predict` obeys them.

    Args:
        run: A `Run` or its folder.
        recall: The share of a class's pictures to catch, as {"defect": 0.95} or "defect=0.95".
        unknown: The share of familiar pictures that may be lost, so that unfamiliar ones are called unknown.
        confidence: How sure it must be that `recall` is reached.
        held_out: Labelled pictures that the run has not had, as anything that `search` takes. By default the run's
            own pictures serve, by cross-validation if need be.
        reset: Drop the model's earlier rules. Otherwise they are kept, and fitted again.
        data: The run's data, if that has moved or was a Python object.
        device: Where the models run.
        progress: Show the progress and the outcome.
        space: The run's space again, if that was a Python object.
        task: The run's task again, if that was a class.
        model: The run's model again, if that was a Python object.

    Returns:
        What `netcarve calibrate --json` prints.
    """
    require_not_empty(held_out, "--held-out")
    sureness = _share(confidence, "--confidence")
    recalls = {name: (_share(share, f"The recall of {name!r}"), sureness) for name, share in _recalls(recall).items()}
    wishes = Wishes(recalls, None if unknown is None else _share(unknown, "--unknown"))
    objects = live_objects(space=space, task=task, model=model)
    device = SEARCH_FLAGS["device"].stored(device)
    with showing_loading(progress) as on_progress:
        facts = calibrate_run(open_run(run), wishes, reset, held_out, data, device, objects, on_progress)
    printer(progress)(decisions.calibrated(facts))
    return facts


def _recalls(recall: Any) -> dict[str, Any]:
    if isinstance(recall, Mapping):
        return {str(name): share for name, share in recall.items()}
    texts = recall if isinstance(recall, list | tuple) else [] if recall is None else [recall]
    if odd := [text for text in texts if "=" not in str(text)]:
        raise InputError(f"--recall is {odd[0]!r}, but must be a class and a share, such as defect=0.95.")
    return dict(text.rsplit("=", 1) for text in texts)


def _share(value: Any, what: str) -> float:
    text = str(value).strip()
    with suppress(ValueError):
        share = float(text.removesuffix("%").replace(",", ".")) / (100 if text.endswith("%") else 1)
        if 1e-6 <= share <= 1 - 1e-6:
            return share
    raise InputError(f"{what} is {value!r}, but must lie between 0 and 1, as 0.95 or 95% does.")


def compare(
    *runs: AnyPath | Run | Sequence[AnyPath | Run],
    data: Any = None,
    label: str | int | None = None,
    class_depth: str | int | None = None,
    device: Any = "auto",
    progress: bool = True,
) -> dict[str, Any]:
    """Measure several runs on the pictures that none of them has had, and test each later one against the first.

    Args:
        runs: Two or more, each a `Run` or its folder. A list of them will do too.
        data: Labelled pictures, as anything that `search` takes. By default the last run's data.
        label: The table's column of labels, as in `search`. By default the last run's.
        class_depth: The level of folders that are the classes, as in `search`. By default the last run's.
        device: Where the models run.
        progress: Show the progress and the outcome.

    Returns:
        What `netcarve compare --json` prints.
    """
    require_not_empty(data, "--data")
    listed = [run for given in runs for run in ([given] if isinstance(given, str | os.PathLike | Run) else given)]
    with showing_loading(progress) as on_progress:
        options = read_options(on_progress, label=label, class_depth=class_depth)
        facts = compare_runs(list(map(open_run, listed)), data, SEARCH_FLAGS["device"].stored(device), options)
    printer(progress)(decisions.compared(facts))
    return facts
