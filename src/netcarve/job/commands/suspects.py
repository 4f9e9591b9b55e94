"""netcarve inspect --suspects: the pictures whose labels a model contradicts that did not train on them."""

import csv
import io
from dataclasses import replace
from typing import Any

import numpy as np

from netcarve import storage
from netcarve.data.dataset import SPLITS, Dataset, joined
from netcarve.data.read_options import Progress
from netcarve.engine.runtime import Runtime
from netcarve.files import write_bytes
from netcarve.job import resources
from netcarve.job.commands.report import write_report
from netcarve.job.cross_validation import cross_validate
from netcarve.job.decision import fit_temperature, with_temperature
from netcarve.job.diagnosis import thumbnails
from netcarve.job.figures import seen_in
from netcarve.job.folder import RunFolder
from netcarve.job.labelled_data import trained_splits
from netcarve.job.reopening import own_data
from netcarve.job.run import Run
from netcarve.job.settings import Settings
from netcarve.job.stored_model import open_model
from netcarve.safe_text import csv_cell
from netcarve.storage.schemas import SUSPECTS

_PICTURES_SHOWN = 48
_COLUMNS = ("file", "label", "suggested", "doubt", "split")


def find_suspects(run: Run, data: Any, device: str, objects: dict[str, Any], progress: Progress) -> dict[str, Any]:
    """Write suspects.csv and add its first pictures to the report. A second call only reads what the first found."""
    run.require_model()
    folder = RunFolder(run.path)
    folder.require_started()
    with folder.locked("Wait for it."):
        if not folder.suspects.exists():
            runtime = resources.choose_runtime(device, True)
            settings = Settings.load(folder.settings)
            settings = replace(settings, request=replace(settings.request, objects=objects))
            with runtime.applied():
                own = own_data(folder, settings, data, runtime, progress)
                storage.write(folder.suspects, SUSPECTS, _rank(run, settings, own, runtime, progress))
            write_report(folder)
        found = storage.read(folder.suspects, SUSPECTS)
        rows = [{key: row[key] for key in _COLUMNS} for row in found["suspects"]]
        if not folder.suspects_table.exists():  # a user may have made notes in it
            write_bytes(folder.suspects_table, _as_csv(rows))
    files = {"table": str(folder.suspects_table), "report": str(folder.report)}
    return {"kind": "suspects", "samples": found["samples"], "suspects": rows, **files, "warnings": found["warnings"]}


def _rank(run: Run, settings: Settings, data: Dataset, runtime: Runtime, progress: Progress) -> dict[str, Any]:
    assert data.source
    model = open_model(run)
    task = model.task
    scores = cross_validate(run, settings, data, runtime, progress).scores
    targets = data.labelled.targets
    siblings = with_temperature(task, fit_temperature(task, scores, targets, settings.recipe.label_smoothing > 0))
    doubts, answers = [siblings.doubts(scores, targets)], [siblings.answers(scores)]
    if len(data.test):
        scores = model.outputs_for(data.test, runtime.device)
        is_new = ~seen_in(data.test, [getattr(data, name) for name in trained_splits(run)])
        doubts.append(np.where(is_new, task.doubts(scores, data.test.targets), 0))
        answers.append(task.answers(scores))
    doubt, answer = np.nan_to_num(np.concatenate(doubts)), np.concatenate(answers)

    pictures = joined(data.labelled, data.test)
    assert pictures.places is not None
    names = data.source.picture_names()
    splits = np.repeat(SPLITS, list(data.samples.values()))
    order = np.argsort(-doubt, kind="stable")[: (doubt > 0.5).sum()]
    rows = [
        {
            "file": names[pictures.places[index]],
            "split": str(splits[index]),
            "label": task.as_text(pictures.targets[index]),
            "suggested": task.as_text(answer[index]),
            "doubt": round(float(doubt[index]), 4),
        }
        for index in order
    ]
    for row, picture in zip(rows, thumbnails(pictures.take(order[:_PICTURES_SHOWN]))):
        row["picture"] = picture
    warnings = ["If --model had trained on these pictures, it has learnt their wrong labels too, and misses them."]
    return {"samples": len(pictures), "suspects": rows, "warnings": warnings if settings.request.model else []}


def _as_csv(rows: list[dict[str, Any]]) -> bytes:
    text = io.StringIO()
    cells = [[csv_cell(value) if isinstance(value, str) else value for value in row.values()] for row in rows]
    csv.writer(text, lineterminator="\n").writerows([_COLUMNS, *cells])
    return text.getvalue().encode()
