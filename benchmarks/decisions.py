"""Calibration, thresholds, unknown pictures, suspect labels and updates, on the real tasks.

    pip install cleanlab
    python benchmarks/decisions.py TASKS_DIR --work FOLDER [--seconds 60] [--seeds 0 1 2] [--tasks clothing ...]

Each case runs on one core, beside another on each further core. Its figures stay in FOLDER, and are not made again.
"""

import argparse
import json
import statistics
from pathlib import Path

import numpy as np
import torch
from measuring import on_each_core, print_row
from scipy import stats
from task_variants import Case

import netcarve
from netcarve.export.predict import Classifier, unit_rows
from netcarve.job import resources
from netcarve.job.cross_validation import cross_validate
from netcarve.job.folder import RunFolder
from netcarve.job.reopening import own_data
from netcarve.job.stored_model import open_model
from netcarve.tasks.curves import reliability

TASKS = ["clothing", "grocery", "signs", "steel", "spoken"]
INSPECTION = "solar"  # which has only spare/ to test on
RECALLS = {INSPECTION: 0.95, "clothing": 0.9, "spoken": 0.9}  # the other tasks have too few pictures of each class
QUIET = {"progress": False}


def tested(run: netcarve.Run, case: Case) -> dict:
    return run.evaluate(case.task / "test", near_duplicates=False, **QUIET)


def outputs_for(classifier: Classifier, paths: list[Path]) -> np.ndarray:
    return np.concatenate([classifier.outputs(classifier.input_for(path)[None]) for path in paths])


def calibration(case: Case) -> dict:
    run = case.whole()
    paths = sorted((case.task / "test").glob("*/*"))
    scores = torch.from_numpy(outputs_for(Classifier(run.path / "model" / "model.onnx"), paths))
    probabilities, answers = scores.softmax(1).max(1)
    is_right = np.array([run.classes[answer] == path.parent.name for answer, path in zip(answers, paths)])
    return {
        "plain softmax": reliability(probabilities.numpy(), is_right).error,
        "calibrated": tested(run, case)["calibration_error"],
    }


def update(case: Case) -> dict:
    fresh, updated = (tested(run, case) for run in (case.whole(), case.updated(2)))
    found = {"fresh search": 1 - fresh["accuracy"], "update": 1 - updated["accuracy"]}
    for name, facts in (("fresh, new classes", fresh), ("update, new classes", updated)):
        found[name] = 1 - statistics.mean(facts["recall"][facts["classes"].index(new)] for new in case.some_classes(2))
    return found | {"its calibration error": updated["calibration_error"]}


def unknown(case: Case) -> dict:
    """The baselines are the usual scores (Hendrycks and Gimpel, 2017; Liu et al., 2020; Sun et al., 2022)."""
    run = case.without(max(1, round(len(case.classes) / 5)))
    netcarve.calibrate(run, unknown=0.05, **QUIET)
    classifier = Classifier(run.path / "model" / "model.onnx")
    paths = sorted((case.task / "test").glob("*/*"))
    is_known = np.array([path.parent.name in run.classes for path in paths])
    outputs = outputs_for(classifier, paths)
    scores, features = np.split(outputs, [len(run.classes)], 1)
    trained = [path for path in (case.task / "train").glob("*/*") if path.parent.name in run.classes]
    neighbours = unit_rows(outputs_for(classifier, trained)[:, len(run.classes) :])
    by_name = {
        "largest probability": torch.from_numpy(scores).log_softmax(1).amax(1).numpy(),
        "energy": np.logaddexp.reduce(scores, 1),
        "nearest neighbour": (unit_rows(features) @ neighbours.T).max(1),
        "netcarve": classifier.decider.familiarity(outputs),
    }
    pairs = is_known.sum() * (~is_known).sum()
    areas = {name: stats.mannwhitneyu(x[is_known], x[~is_known]).statistic / pairs for name, x in by_name.items()}

    others = [path for task in TASKS if task != case.task.name for path in (case.task.parent / task).glob("test/*/*")]
    strangers = outputs_for(classifier, sorted(others)[::25])
    is_rejected = classifier.decider.classes(outputs) < 0
    return areas | {
        "familiar lost": is_rejected[is_known].mean(),
        "held-out classes rejected": is_rejected[~is_known].mean(),
        "other tasks rejected": (classifier.decider.classes(strangers) < 0).mean(),
    }


def suspects(case: Case) -> dict:
    """Count the flips among the first 15% of all pictures. cleanlab gets the same calibrated probabilities."""
    from cleanlab.filter import find_label_issues
    from cleanlab.rank import get_label_quality_scores

    from netcarve.job.decision import fit_temperature

    run, flips = case.flipped(0.1)
    facts = run.inspect(suspects=True, **QUIET)
    model, runtime = open_model(run), resources.choose_runtime("cpu", True)
    data = own_data(RunFolder(run.path), model.settings, None, runtime)
    scores = cross_validate(run, model.settings, data, runtime, lambda *_: None).scores
    labels = data.labelled.labels
    probabilities = (scores / fit_temperature(model.task, scores, labels, True)).double().softmax(1).numpy()
    names = np.array(data.source.picture_names())[data.labelled.places]
    issues = find_label_issues(labels, probabilities, return_indices_ranked_by="self_confidence", n_jobs=1)
    rankings = {
        "netcarve": [row["file"] for row in facts["suspects"]],
        "cleanlab's issues": names[issues],
        "cleanlab's scores": names[np.argsort(get_label_quality_scores(labels, probabilities))],
    }
    count = round(0.15 * len(labels))
    return {
        who: len(flips & {Path(name).name for name in files[:count]}) / len(flips) for who, files in rankings.items()
    }


def recall(case: Case) -> dict:
    """Ask for a recall of each class in turn, by cross-validation, and see how often new pictures keep the promise."""
    is_inspection = case.task.name == INSPECTION
    run = case.whole() if is_inspection else case.without(round(len(case.classes) / 5))
    paths = sorted((case.task / ("spare" if is_inspection else "test")).glob("*/*"))
    paths = [path for path in paths if path.parent.name in run.classes]
    labels = np.array([run.classes.index(path.parent.name) for path in paths])
    scores = outputs_for(Classifier(run.path / "model" / "model.onnx"), paths)[:, : len(run.classes)]
    wanted = RECALLS[case.task.name]
    rows = []
    for name in ["faulty"] if is_inspection else run.classes:
        rule = netcarve.calibrate(run, recall={name: wanted}, reset=True, **QUIET)["recall"][name]["with"]
        index = run.classes.index(name)
        is_given = open_model(run).decider().classes(scores) == index
        is_usual = scores.argmax(1) == index
        rows.append(
            {
                "asked": wanted,
                "kept": is_given[labels == index].mean() >= wanted,
                "recall": is_given[labels == index].mean(),
                "false alarms": is_given[labels != index].mean(),
                "false alarms foretold": rule["false_alarms"] / rule["others"],
                "recall without": is_usual[labels == index].mean(),
                "false alarms without": is_usual[labels != index].mean(),
            }
        )
    return {key: np.mean([row[key] for row in rows]) for key in rows[0]}


PARTS = {part.__name__: part for part in (calibration, update, unknown, suspects, recall)}


def measure(case: Case) -> None:
    for name, part in PARTS.items():
        path = case.folder / f"{name}.json"
        applies = case.task.name in (RECALLS if part is recall else TASKS)
        if applies and not path.exists():
            path.write_text(json.dumps({key: float(value) for key, value in part(case).items()}))


def print_tables(cases: list[Case]) -> None:
    for part in PARTS:
        by_task = {}
        for case in cases:
            if (path := case.folder / f"{part}.json").exists():
                by_task.setdefault(case.task.name, []).append(json.loads(path.read_text()))
        if not by_task:
            continue
        columns = list(next(iter(by_task.values()))[0])
        print_row(part, "seeds", *columns)
        by_task["mean"] = [seed for seeds in by_task.values() for seed in seeds]
        for task, seeds in by_task.items():
            print_row(task, len(seeds), *(f"{statistics.mean(seed[key] for seed in seeds):.1%}" for key in columns))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--tasks", nargs="+", default=[*TASKS, INSPECTION])
    parser.add_argument("--here", action="store_true", help="measure in this process, and print nothing")
    args = parser.parse_args()
    cases = [Case(args.folder / task, seed, args.seconds, args.work) for seed in args.seeds for task in args.tasks]
    if args.here:
        measure(*cases)
        return
    flags = [args.folder, "--work", args.work, "--seconds", args.seconds, "--here"]
    on_each_core([[__file__, *flags, "--tasks", case.task.name, "--seeds", case.seed] for case in cases])
    print_tables(cases)


if __name__ == "__main__":
    main()
