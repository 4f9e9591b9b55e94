"""Run folders with known contents, made from a real one."""

import json
import shutil
from html.parser import HTMLParser
from pathlib import Path

import numpy as np

from netcarve.data.dataset import Split
from netcarve.job.commands.report import write_report
from netcarve.job.diagnosis import write_diagnosis
from netcarve.job.folder import RunFolder
from netcarve.tasks import Prediction


def copy_of(source, place="run"):
    left_out = shutil.ignore_patterns("checkpoints", "report.html", "diagnosis.json", "*.safetensors", "*.onnx")
    return Path(shutil.copytree(source, place, ignore=left_out))


def change(path, *keys, **fields):
    content = part = json.loads(path.read_text())
    for key in keys:
        part = part[key]
    part.update(fields)
    path.write_text(json.dumps(content))


def write_events(run, *events):
    """Each is a kind, its seconds and its fields."""
    lines = (json.dumps({"format": 1, "event": kind, "seconds": at, **fields}) + "\n" for kind, at, fields in events)
    (run / "events.jsonl").write_text("".join(lines))


def diagnose(run, names, labels, answers):
    predictions = list(map(Prediction, answers, np.linspace(0.6, 0.99, len(labels))))
    store = np.random.default_rng(0).integers(0, 255, (7, 12, 12, 3), np.uint8)
    split = Split(store, np.arange(len(labels)) % len(store), np.asarray(labels))
    write_diagnosis(run / "diagnosis.json", predictions, split, "validation")
    change(run / "settings.json", "data", classes=names)


def diagnose_many(run, names, each=20):
    rng = np.random.default_rng(0)
    labels = np.repeat(np.arange(len(names)), each)
    guesses = rng.integers(len(names), size=len(labels))
    diagnose(run, names, labels, np.where(rng.random(len(labels)) < 0.7, labels, guesses))


def give_front(run):
    """Points 3, 5 (the pick) and 8, by rising latency and falling MACs. Point 8 is finished."""
    architecture = json.loads((run / "result.json").read_text())["architecture"]
    common = {"architecture": architecture, "params": 9000, "supernet_accuracy": 0.5}
    front = [
        common
        | {"id": n, "macs": 10**6 // n, "latency_ms": n / 4, "picked": n == 5, "estimated_accuracy": 0.7 + n / 50}
        for n in (3, 5, 8)
    ]
    change(run / "result.json", front=front, accuracy={"validation": 0.8125, "test": 0.79})
    (run / "picks" / "8").mkdir(parents=True)
    change(shutil.copyfile(run / "result.json", run / "picks" / "8" / "result.json"), "accuracy", validation=0.875)


class Page(HTMLParser):
    """A run's report, as the words under each id and each of the front's points."""

    def __init__(self, run):
        super().__init__()
        self.words, self.tags, self._open = {}, [], []
        self.feed(write_report(RunFolder(run)).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.tags.append((tag, attributes))
        if tag not in ("img", "meta", "link"):
            self._open.append(attributes.get("id") or attributes.get("data-details"))

    def handle_endtag(self, tag):
        self._open.pop()

    def handle_data(self, data):
        for name in filter(None, self._open):
            self.words.setdefault(name, []).extend(data.split())

    def __getitem__(self, name):
        return " ".join(self.words.get(name, ()))
