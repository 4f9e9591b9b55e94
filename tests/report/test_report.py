import base64
import dataclasses
import io
import json
import math
import re
import shlex
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image
from report_runs import Page, change, copy_of, diagnose, diagnose_many, give_front, write_events

from netcarve.api import jobs
from netcarve.cli import commands
from netcarve.data.dataset import Split
from netcarve.errors import InputError
from netcarve.job import tensorboard_log
from netcarve.job.commands import report as reporting
from netcarve.job.diagnosis import write_diagnosis
from netcarve.job.folder import RunFolder
from netcarve.models.darts.published import PUBLISHED
from netcarve.report.charts import Axis, line_chart
from netcarve.report.choices import explained_variance
from netcarve.report.command import repeat
from netcarve.report.record import Record
from netcarve.tasks import Prediction


@pytest.fixture
def run(finished):
    return copy_of(finished.path)


def lines_of(chart):
    lines = ElementTree.fromstring(chart).findall("{*}polyline")
    return [[tuple(map(float, point.split(","))) for point in line.get("points").split()] for line in lines]


@pytest.mark.parametrize(("values", "log_y"), [([0, 5, 10], False), ([0.01, 1, 100], True)])
def test_a_chart_is_a_file_whose_points_lie_in_proportion(values, log_y):
    chart = line_chart({"<b>&\udcff\x00": [*enumerate(values), (3, math.nan)]}, "x", "y", log_y=log_y)
    ((first, middle, last),) = lines_of(chart.encode())
    assert first[0] < last[0] and first[1] > last[1]
    assert middle == pytest.approx(np.mean([first, last], 0), abs=0.1)
    assert "<b>&\ufffd\ufffd" in ElementTree.fromstring(chart).itertext()


@pytest.mark.parametrize("log_y", [False, True])
@pytest.mark.parametrize("points", [[], [(1, 1)], [(0, 0), (1, 0)], [(0, 5), (1e9, 5)], [(0, 0), (1, 1e-9), (2, 3e4)]])
def test_a_chart_holds_any_points(points, log_y):
    (line,) = lines_of(line_chart({"a": points}, "x", "y", log_y=log_y))
    assert len(line) == len(points) and all(0 < x < 440 and 0 < y < 240 for x, y in line)


def test_ticks_are_round():
    for values, words in (([0.07, 0.58], "0 0.2 0.4 0.6"), ([14.6e6, 15.9e6], "14.5M 15M 15.5M 16M")):
        axis = Axis.over(values)
        assert " ".join(map(axis.tick_label, axis.ticks)) == words


def test_a_real_runs_report_has_its_figures_and_needs_no_other_file(run, finished):
    page = Page(run)
    assert f"Test accuracy {finished.result['accuracy']['test']:.1%}" in page["glance"]
    assert all(page[part] for part in ("front", "network", "curves", "time", "exports", "repeat"))
    assert "netcarve verify run" in page["verdict"] and not page["state"]
    assert all(a[key].startswith("data:") for _, a in page.tags for key in ("src", "href") if key in a)


def test_the_front_tells_estimates_from_measurements(run):
    give_front(run)
    page = Page(run)
    assert "≈76.0%, an estimate" in page["3"] and "netcarve export run --pick 3" in page["3"]
    assert "81.2%, measured" in page["5"] and "87.5%, measured" in page["8"]
    assert "estimate" not in page["5"] + page["8"] and "Predicted latency, ms" in page["front"]
    assert sum(tag == "circle" and a.get("class") == "paper" for tag, a in page.tags) == 1


def candidate(number, score, **architecture):
    fields = {"id": number, "architecture": architecture, "macs": 100 + number, "params": 9, "score": score}
    return "candidate", 2, fields | {"supernet_accuracy": None}


def test_a_run_that_is_still_going_is_reported_under_its_lock(run):
    (run / "result.json").unlink()
    change(run / "settings.json", space="/gone/own.py:build")
    scores = [1, 5, 2, 6, 1, 5, 2, 6]  # `a` moves them by four, `b` by one
    scored = [candidate(n, score, a=n % 2, b=n // 2 % 2, fixed=1) for n, score in enumerate(scores)]
    write_events(run, ("phase", 1, {"phase": "search"}), *scored, *scored[5:])
    with (run / "events.jsonl").open("a") as file:
        file.write('{"format": 1, "event": "cand')
    with RunFolder(run).locked():
        page = Page(run)
    assert "search phase" in page["state"] and "netcarve resume run" in page["state"]
    assert [a["data-details"] for _, a in page.tags if "data-details" in a] == ["0", "1", "3"]
    assert "over 8 candidates" in page["choices"] and "fixed" not in page["choices"]
    assert "a 93% 1 +2.00 0 -2.00 b 0%" in page["choices"]  # 1 - (2 / 6) / (34 / 7)
    (run / "events.jsonl").unlink()
    assert "has not finished" in Page(run)["state"]


def test_a_choice_with_many_values_explains_nothing_by_chance():
    random = np.random.default_rng(0)
    assert (
        np.mean([explained_variance(random.normal(size=(20, 3)).tolist()) for _ in range(50)]) < 0.08
    )  # plainly, a third
    assert (
        explained_variance([[1], [2]]) == explained_variance([[1, 1], [1]]) == 0
        and explained_variance([[1, 1], [2, 2]]) == 1
    )


def test_a_resumed_run_counts_all_its_time_but_draws_each_step_once(run):
    def accuracy(at, step):
        return "accuracy", at, {"step": step, "accuracy": step / 100, "peak_memory": step * 1e7, "memory": 1e6}

    opening = [("phase", 1, {"phase": "load"}), ("settings", 2, {"memory": "a plan"})]
    first = [("phase", 2, {"phase": "train"}), accuracy(12, 10), accuracy(22, 20)]
    second = [("resumed", 14, {"phase": "train", "step": 10}), accuracy(24, 20), accuracy(34, 30)]
    write_events(run, *opening, *first, *opening, *second)
    page = Page(run)
    assert "start-up 2.0s 5% load 2.0s 5% train 40s 91% 300MB" in page["time"]
    curves = re.search(r'id="curves".*?(<svg.*?</svg>)', (run / "report.html").read_text(), re.DOTALL)[1]
    (start, _), (middle, _), (end, _) = lines_of(curves)[0]
    assert (middle - start) / (end - start) == pytest.approx(22 / 32, abs=0.01)


def test_a_search_without_a_model_draws_its_cells_and_probabilities(run):
    change(run / "settings.json", space="darts", method="pdarts")
    nothing = {"accuracy": {"validation": None, "test": None}, "latency_ms": None, "trained": False, "front": []}
    change(run / "result.json", architecture=PUBLISHED["PDARTS"]._asdict(), **nothing)
    write_events(
        run,
        ("pruned", 1, {"kept": {"normal.2.0": ["skip_connect", "sep_conv_3x3"]}}),
        ("probabilities", 2, {"probabilities": {"normal.2.0": [0.25, 0.75], "lost": [math.nan] * 2}}),
        ("pruned", 2, {"kept": {"normal.2.0": ["sep_conv_3x3"]}}),
    )
    page = Page(run)
    assert "normal.2.0 75% sep_conv_3x3 75% skip_connect 25%" in page["choices"]
    assert "no model" in page["state"] and "accuracy" not in page["glance"]
    assert "skip_connect dil_conv_3x3 s2 = their sum" in page["network"]
    assert sum(a.get("class") == "wire" for _, a in page.tags) == 2 * (8 + 4)


def test_a_cell_of_nas_bench_201_has_a_wire_for_each_edge_that_is_there(run):
    edges = dict.fromkeys(["0-1", "0-2", "1-2", "0-3", "1-3"], "nor_conv_3x3") | {"2-3": "none"}
    change(run / "settings.json", space="nb201", method="train")
    change(run / "result.json", architecture=edges, front=[])
    write_events(run)
    page = Page(run)
    assert sum(a.get("class") == "wire" for _, a in page.tags) == 5 and not page["verdict"]


def test_the_verdict_and_the_exports_are_given(run):
    trials = [{"picked": not n, "score": n or None, "accuracy": 0.5 + n / 10} for n in range(3)]
    (run / "verify.json").write_text(json.dumps({"trials": trials, "split": "test"}))
    assert "unfinished, with 3 networks" in Page(run)["verdict"]
    change(run / "verify.json", verdict="Within noise.", tau=None, gain=0.012, gain_interval=[-0.004, 0.028])
    int8 = {"file": "q.onnx", "bytes": 81000, "latency_ms": 0.25, "accuracy": 0.8, "float_accuracy": 0.81}
    change(run / "model" / "model.json", int8=int8 | {"split": "test", "samples": 100})
    page = Page(run)
    assert "Within noise. Points gained over random +1.20 95% interval -0.40 to +2.80" in page["verdict"]
    chart = re.search(r'id="verdict".*?(<svg.*?</svg>)', (run / "report.html").read_text(), re.DOTALL)[1]
    assert len(lines_of(chart)) == 1  # the pick, which has no score
    assert "model/q.onnx 81kB, 0.25 ms, 80.0% on 100 test pictures (float: 81.0%)" in page["exports"]


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_a_diagnosis_counts_answers_and_keeps_the_surest_mistakes(channels):
    store = np.random.default_rng(0).integers(0, 255, (6, 5, 4, channels), np.uint8)
    predictions = list(map(Prediction, [0, 1, 2, 1, 1], [0.9, 0.7, 0.8, 0.9, 0.6]))
    split = Split(store, np.array([5, 4, 3, 2, 1]), np.array([0, 0, 1, 1, 0], np.uint8))
    write_diagnosis(path := Path("diagnosis.json"), predictions, split, "test")
    found = json.loads(path.read_text())
    assert found["confusion"] == [[0, 0, 1], [0, 1, 2], [1, 1, 1], [1, 2, 1]]
    assert [(m["label"], m["answer"], m["probability"]) for m in found["mistakes"]] == [
        (1, 2, 0.8),
        (0, 1, 0.7),
        (0, 1, 0.6),
    ]
    picture = Image.open(io.BytesIO(base64.b64decode(found["mistakes"][0]["picture"].partition(",")[2])))
    assert np.array_equal(np.atleast_3d(picture), store[3, ..., : 3 if channels >= 3 else 1])


def test_the_matrix_has_true_classes_in_its_rows(run):
    diagnose(run, ["horse", "zebra", "unseen"], [0, 0, 0, 1], [0, 1, 1, 1])
    page = Page(run)
    assert "1 horse 1 2 2 zebra 1 3 unseen" in page["matrix"]
    assert "horse 1 of 3" in page["confusion"] and "horse taken for zebra 2" in page["confusion"]


def test_a_thousand_classes_make_a_small_page(run):
    diagnose_many(run, [f"class {n}" for n in range(1000)], each=5)
    assert "the 100 classes, of 1,000" in Page(run)["confusion"]
    assert (run / "report.html").stat().st_size < 100_000


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("settings.json", '{"format": 1}'),
        ("result.json", "{}"),
        ("result.json", '{"format": 99}'),
        ("result.json", '{"front": 3}'),
        ("events.jsonl", "[1]\n"),
        ("events.jsonl", '{"eve\n{}\n'),
        ("verify.json", "{"),
        ("diagnosis.json", '{"confusion": [[0, 0, 0]]}'),
    ],
)
def test_a_damaged_file_is_an_input_error(run, name, content):
    (run / name).write_text(content)
    with pytest.raises(InputError, match=r"damaged|JSON|format"):
        Page(run)


def test_writers_do_not_disturb_each_other(run):
    before = set(run.iterdir())
    with ThreadPoolExecutor(4) as pool:
        (path,) = set(pool.map(reporting.write_report, [RunFolder(run)] * 12))
    assert set(run.iterdir()) == before | {path} and path.read_text().endswith("</html>")


def test_a_report_begun_before_the_run_ended_does_not_replace_the_last_one(run, monkeypatch):
    render, aside = reporting.render, (run / "result.json").rename("aside.json")

    def ending(record):
        if aside.exists():
            aside.rename(run / "result.json")
        return render(record)

    monkeypatch.setattr(reporting, "render", ending)
    assert not Page(run)["state"]


@pytest.fixture
def request_of(monkeypatch):
    """What a command line asks for, as settings.json would have it."""
    asked = []

    def start(job, request, *_):
        asked.append(request)
        return SimpleNamespace(path=None, result=None)

    def read(line):
        commands.app(shlex.split(line)[1:], standalone_mode=False)
        return json.loads(json.dumps(dataclasses.asdict(asked.pop())))

    monkeypatch.setattr(jobs.Job, "start", start)
    monkeypatch.setattr(jobs, "Run", lambda path, result: None)
    return read


def repeating(request):
    return repeat(Record("run", {"request": request}, [], {}, {}, {}, {}, {}, {}))


@pytest.mark.parametrize(
    "line",
    [
        "search demo",
        "search demo --pretrained none --time 1h30.5s --max-macs 1234567 --max-params 200k --memory 3GiB --seed 4",
        "search \"it's $(here)\" --image-size 48x64 --resize pad --augment none --group '-(\\d+) x' --metric balanced",
        "search demo --method pdarts --set add_layers=0,3,6 --set rate=1e-3 --set one=2, --epochs 3 --devices 2",
        "search demo --space 'my space.py:build' --searcher random --augment shift,mirror --device cpu",
        "search demo --searcher random",
        "search demo --pretrained resnet50",
        "search demo --space resnet --pretrained resnet18",
        "search demo --space resnet --method spos",
        "search demo --max-latency 0.25ms --runtime torch --latency-threads 2 --tensorboard",
        "search demo --task own.py:Task --searcher random --method spos",
        "train demo --arch PDARTS",
        "train demo --arch default",
        "pdarts search --tmp_data_dir demo --add_layers 2 --add_layers 4 --cutout" + " --dropout_rate 0.2" * 3,
        "pdarts train --tmp_data_dir demo --arch DARTS_V2 --auxiliary --learning_rate 0.1 --cifar100",
    ],
)
def test_the_repeating_command_asks_for_the_same_run(request_of, line):
    Path("it's $(here)").mkdir()
    request = request_of(f"netcarve {line}")
    assert request_of(repeating(request).command) == request


def test_what_no_command_can_repeat_is_said(request_of):
    request = request_of("netcarve search demo --epochs 2")
    assert repeating(request) == ("netcarve search demo --epochs 2", [])
    command, (remark,) = repeating(request | {"data": "python:data"})
    assert command == "netcarve search DATA --epochs 2" and "given from Python" in remark
    assert repeating(request | {"parent": "my run", "pick": 0}).command == "netcarve export 'my run' --pick 0"


def test_tensorboard_reads_the_scalars_while_the_run_goes_on():
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    listener = tensorboard_log.TensorBoardLog(Path("board"))
    for event, fields in (
        ("settings", {"memory": "a plan"}),
        ("phase", {"phase": "finish", "memory": 3e6}),
        ("accuracy", {"step": 5, "accuracy": 0.5, "loss": None}),
        ("accuracy", {"step": 9, "accuracy": 0.75, "loss": 2}),
        ("candidate", {"id": 4, "score": -1.5, "supernet_accuracy": None}),
        ("finished", {"accuracy": {"validation": 0.25, "test": None}}),
    ):
        listener({"event": event, "seconds": 7.2, **fields})
    found = reader.EventAccumulator("board").Reload()
    listener.close()
    assert {tag: [(s.step, s.value) for s in found.Scalars(tag)] for tag in found.Tags()["scalars"]} == {
        "memory/resident_MB": [(7, 3)],
        "finish/accuracy": [(5, 0.5), (9, 0.75)],
        "finish/loss": [(9, 2)],
        "candidates/score": [(4, -1.5)],
        "result/validation_accuracy": [(0, 0.25)],
    }


def test_without_tensorboard_the_extra_is_named(monkeypatch):
    monkeypatch.setattr(tensorboard_log.importlib.util, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=re.escape('pip install ".[tensorboard]"')):
        tensorboard_log.require_tensorboard()
