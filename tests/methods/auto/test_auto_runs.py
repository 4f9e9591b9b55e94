"""Whole runs of the default method, on a narrow ResNet with random weights in place of the portfolio's."""

import itertools
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from support import photos, shapes, temperature_of, weights, write_dinov2, write_folders, write_resnet

import netcarve
from netcarve.data.batches import Feed
from netcarve.display import summaries
from netcarve.job import resources
from netcarve.job.latency_checks import Timer
from netcarve.kernels import layout
from netcarve.latency import samples, tables, timing
from netcarve.latency.measure import inference
from netcarve.methods.auto import checks, portfolio, recipes, trials
from netcarve.space import cost
from netcarve.space.blocks import traced
from netcarve.training import final

QUIET = {"device": "cpu", "progress": False}
RESNET = "timm/resnet18.a1_in1k"
OTHER_RESNET = "timm/resnet50.a1_in1k"


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    """A folder for NETCARVE_WEIGHTS, with one backbone of the portfolio."""
    folder = tmp_path_factory.mktemp("weights")
    (folder / RESNET).mkdir(parents=True)
    write_resnet(folder / RESNET / "model.safetensors")
    return folder


@pytest.fixture
def online(hub, monkeypatch):
    monkeypatch.setenv("NETCARVE_WEIGHTS", str(hub))


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    return write_folders(tmp_path_factory.mktemp("data") / "photos", *photos(120, 32))


@pytest.fixture(scope="module")
def run(hub, pictures, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NETCARVE_WEIGHTS", str(hub))
        return netcarve.search(pictures, epochs=4, max_macs="6M", out=tmp_path_factory.mktemp("runs") / "run", **QUIET)


def settings_of(run):
    return json.loads((run.path / "settings.json").read_text())


def write_unlabelled(count=40):
    images, _ = photos(120 + count, 32)
    Path("unlabelled").mkdir()
    for index, image in enumerate(images[120:]):
        Image.fromarray(image).save(f"unlabelled/{index}.png")
    return "unlabelled"


def test_it_runs_in_the_plain_form_that_mps_gets(online, pictures, monkeypatch):
    choose = resources.choose_runtime
    monkeypatch.setattr(resources, "choose_runtime", lambda *args, **kwargs: choose(*args, **kwargs).in_plain_form())
    run = netcarve.search(pictures, epochs=4, max_macs="6M", int8=True, **QUIET)
    assert settings_of(run)["runtime"]["contiguous"] and run.accuracy["test"] > 0.8
    with layout.contiguous(), inference(1):
        assert not torch._C._len_torch_dispatch_stack()  # or a latency would include its work


def test_it_is_the_default_and_says_what_it_tried_and_lacked(run, capsys):
    selection = run.result["selection"]
    assert run.result["method"] == "auto" and run.macs <= 6e6 and run.accuracy["test"] > 0.8
    (winner,) = [row for row in selection["tried"] if row["picked"]]
    assert len(selection["tried"]) > 1 and all(row["macs"] <= 6e6 for row in selection["tried"])
    assert (winner["start"], winner["resolution"], winner["macs"]) == (RESNET, run.architecture["resolution"], run.macs)
    assert "timm/mobilenetv3_large_100.ra_in1k" in selection["lacking"]
    assert [entry["licence"] for entry in selection["weights"]] == ["apache-2.0"]
    summary = subprocess.run([sys.executable, "-m", "netcarve", "inspect", run.path], capture_output=True, text=True)
    for text in (summary.stdout, (run.path / "report.html").read_text()):
        assert "(the winner)" in text and "for lack of their weights" in text and "apache-2.0" in text
        assert "sq. error" in text and f"{winner['probe_error']:.3f}" in text


def test_an_interrupted_run_gives_the_same_weights(run, pictures, online, broken_up):
    again, phases = broken_up(4, netcarve.search, pictures, epochs=4, max_macs="6M", out="run", resume="auto", **QUIET)
    assert {"select", "finish"} <= set(phases)
    assert weights(again.path) == weights(run.path) and again.accuracy == run.accuracy
    assert not Path("run/checkpoints/selection").exists()


def test_a_long_run_on_few_pictures_is_a_soup_with_dropout_and_resumes(pictures, online, broken_up, monkeypatch):
    monkeypatch.setattr(recipes, "_WHOLE_ROUND_EPOCHS", 2)
    monkeypatch.setattr(recipes, "_SHORT_ROUND_EPOCHS", 2)
    monkeypatch.setattr(recipes, "_FEWEST_ROUND_STEPS", 1)
    flags = {"epochs": 8, "max_macs": "6M", **QUIET}
    run = netcarve.search(pictures, **flags)
    reasons = " ".join(run.result["selection"]["reasons"])
    assert "train it 4 times" in reasons and "10% of the channels drop out" in reasons
    assert run.result["trained_on_validation"] and run.accuracy["test"] > 0.8
    again, _ = broken_up(6, netcarve.search, pictures, out="again", resume="auto", **flags)
    assert weights(again.path) == weights(run.path) and again.accuracy == run.accuracy


def test_a_point_of_the_front_and_a_check_of_the_search_work(run, online, method_alone):
    folder = shutil.copytree(run.path, "run")
    cheaper = min(run.front, key=lambda point: point["macs"])
    assert not cheaper["picked"]
    point = netcarve.export_run(folder, pick=cheaper["id"], epochs=2, progress=False)
    assert point.macs == cheaper["macs"] and point.accuracy["test"] > 0.6
    trained = netcarve.verify_run(folder, epochs=1, networks=3, **QUIET)["trials"]
    assert [trial["macs"] for trial in trained if trial["picked"]] == [run.macs] * 3 and len(trained) == 6


@pytest.mark.parametrize("start", ["none", RESNET])
def test_validation_pictures_are_scored_before_they_train_and_test_pictures_never_do(
    start, online, monkeypatch, method_alone
):
    """The labels are random, so a picture is classified rightly only if it has been trained on."""
    monkeypatch.setattr(recipes, "_DROPOUT", 0.0)  # like augmentation, it hinders learning by heart
    random = np.random.default_rng(0)
    sizes = {"train": 32, "validation": 32, "test": 32}
    data = {
        name: (random.integers(256, size=(n, 16, 16, 3), dtype=np.uint8), np.arange(n) % 4) for name, n in sizes.items()
    }
    flags = {"epochs": 80, "image_size": 16 if start == "none" else 64, "augment": "none", "max_macs": "20M"}
    run = netcarve.search(data, pretrained=start, teacher="none", **flags, **QUIET)
    assert run.result["trained_on_validation"] and max(run.accuracy.values()) < 0.55
    afterwards = run.evaluate(data, split="validation")
    assert afterwards["accuracy"] > 0.85 and "has trained on these" in afterwards["warnings"][-1]


def test_gray_pictures_get_pretrained_weights_and_what_the_user_sets_is_obeyed(online, method_alone):
    flags = {"image_size": 72, "augment": "vflip,colour", "no_test": True, "pretrained": "resnet18"}
    run = netcarve.search(shapes(60, (20, 20)), epochs=1, max_macs="8M", **flags, **QUIET)
    settings = settings_of(run)
    assert run.result["pretrained"]["source"] == RESNET and run.macs <= 8e6
    assert settings["data"]["input_shape"] == [1, 72, 72] and run.architecture["resolution"] == 72
    assert {kind for kind, strength in settings["recipe"]["augmentation"].items() if strength} == {"vflip", "colour"}
    assert run.accuracy["test"] is None and run.result["samples"] == {"train": 54, "validation": 6, "test": 0}
    own = run.evaluate(shapes(60, (20, 20)))
    assert own["samples"] == 60 and "has trained on these" in own["warnings"][-1]


def test_offline_it_trains_from_scratch_and_says_why(method_alone):
    run = netcarve.search(photos(60, 32), epochs=2, max_macs="5M", **QUIET)
    selection = run.result["selection"]
    assert (run.result["method"], run.result["space"], run.result["pretrained"]) == ("auto", "elastic", None)
    assert "No pretrained weights could be had" in selection["reasons"][0] and RESNET in selection["lacking"]
    assert "NETCARVE_WEIGHTS" in " ".join(settings_of(run)["notes"])


def onnx_accuracy(run, images, labels):
    session = onnxruntime.InferenceSession(run.path / "model" / "model.onnx")
    (scores,) = session.run(None, {"pictures": (images.transpose(0, 3, 1, 2) / 255).astype(np.float32)})
    return float((scores.argmax(1) == labels).mean())


def is_quantised(run):
    return "QuantizeLinear" in {node.op_type for node in onnx.load(run.path / "model" / "model.onnx").graph.node}


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """A machine whose table says that a million MACs take a millisecond. Measurements differ by two factors."""
    facts = {"speedup": 1, "slowness": 1}
    networks = itertools.islice(samples.samples(), 0, 160, 8)
    rows = [{"blocks": traced(n.network, n.input_shape), "whole": n.whole} for n in networks]
    times = [0.001 + sum(map(macs_of, row["blocks"])) / 1e6 for row in rows]

    def measured(self, network):
        in_floats = facts["slowness"] * cost(network, self.input_shape).macs / 1e6
        return in_floats / facts["speedup"] if self.int8 else in_floats

    monkeypatch.setenv("NETCARVE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(tables, "_FEWEST_ROWS", 10)
    monkeypatch.setattr(tables, "_profile", lambda *_: timing.table(rows, times, "onnxruntime", 1))
    monkeypatch.setattr(Timer, "__call__", measured)
    return facts


def macs_of(block):
    return block.channels * block.height * block.width * block.reads


@pytest.mark.parametrize(("int8", "speedup", "precision"), [(None, 4, "int8"), (None, 0.9, "fp32"), (False, 4, "fp32")])
def test_int8_wins_where_it_buys_a_better_network(int8, speedup, precision, online, machine):
    """Only a fine pattern tells these classes apart, and only int8 can afford the resolution that shows it."""
    machine["speedup"] = speedup
    labels = np.arange(90) % 2
    stripes = np.where(labels[:, None, None], np.arange(64) % 2, np.arange(64)[:, None] % 2)
    images = (np.random.default_rng(0).integers(100, size=(90, 64, 64)) + 100 * stripes).astype(np.uint8)[..., None]
    data = {"train": (images[:60], labels[:60]), "test": (images[60:], labels[60:])}
    run = netcarve.search(data, epochs=1, max_latency=2.0, int8=int8, pretrained="resnet18", **QUIET)
    assert run.result["precision"] == precision and is_quantised(run) == (precision == "int8")
    assert run.macs / 1e6 <= 2 * (speedup if precision == "int8" else 1)
    assert (run.macs > 4e6) == (precision == "int8")
    assert run.accuracy["test"] == onnx_accuracy(run, *data["test"])
    assert run.result["latency_ms"] <= run.result["typical_latency_ms"]


@pytest.fixture
def fragile_and_sturdy(monkeypatch):
    """Two backbones with the same features. One has an unused channel so large that int8 rounds the others to zero."""
    for source, bias in ((RESNET, 1e4), (OTHER_RESNET, 0)):
        path = Path("weights", source, "model.safetensors")
        path.parent.mkdir(parents=True)
        tensors = load_file(write_resnet(path))
        tensors["bn1.bias"][0] = bias
        for reader in ("layer1.0.conv1", "layer2.0.conv1", "layer2.0.downsample.0"):
            tensors[f"{reader}.weight"][:, 0] = 0
        save_file(tensors, path)
    monkeypatch.setenv("NETCARVE_WEIGHTS", "weights")


@pytest.mark.parametrize(("int8", "winner"), [(False, RESNET), (True, OTHER_RESNET)])
def test_with_int8_a_backbone_that_quantises_badly_loses(int8, winner, fragile_and_sturdy, pictures):
    run = netcarve.search(pictures, epochs=2, image_size=32, int8=int8, pretrained=True, **QUIET)
    assert run.result["selection"]["tried"][0]["start"] == winner and run.accuracy["test"] > 0.8


def test_the_harm_of_int8_outlasts_a_further_probe(fragile_and_sturdy, pictures, monkeypatch):
    best = checks.Checks.best

    def after_probing_again(self, probes, *among):
        best(self, probes, *among)
        for candidate in probes.ranking():
            probes.probe_faster_alternative(candidate)
        return best(self, probes, *among)

    monkeypatch.setattr(checks.Checks, "best", after_probing_again)
    run = netcarve.search(pictures, epochs=1, image_size=32, int8=True, pretrained=True, **QUIET)
    assert run.result["selection"]["tried"][0]["start"] == OTHER_RESNET


def test_a_backbone_that_measures_slower_than_predicted_gets_fewer_pixels(pictures, online, machine, method_alone):
    machine["slowness"] = 3
    run = netcarve.search(pictures, epochs=1, max_latency=30, int8=False, pretrained="resnet18", **QUIET)
    assert 3e6 < run.macs <= 10e6 and all(row["macs"] <= 11e6 for row in run.result["selection"]["tried"])


@pytest.mark.parametrize(("speedup", "precision"), [(3, "int8"), (1.1, "fp32")])
def test_a_network_from_scratch_grows_if_int8_is_faster(speedup, precision, machine):
    machine["speedup"] = speedup
    run = netcarve.search(shapes(60), epochs=1, max_latency=0.2, **QUIET)
    assert run.result["precision"] == precision and is_quantised(run) == (precision == "int8")
    assert (run.macs > 0.2e6) == (precision == "int8") and run.macs <= 0.2e6 * speedup


def test_with_int8_every_answer_is_that_of_the_shipped_file_which_an_export_leaves_alone(monkeypatch):
    images, labels = shapes(200)
    data = {"train": (images[:100], labels[:100]), "test": (images[100:], labels[100:])}
    run = netcarve.search(data, epochs=2, max_macs="100k", int8=True, **QUIET)
    shipped = (run.path / "model" / "model.onnx").read_bytes()
    assert run.result["precision"] == "int8" and is_quantised(run)
    assert run.accuracy["test"] == run.evaluate(data)["accuracy"] == onnx_accuracy(run, *data["test"])
    (scores,) = onnxruntime.InferenceSession(shipped).run(
        None, {"pictures": np.float32(images[:1, None, ..., 0] / 255)}
    )
    surest = (torch.tensor(scores) / temperature_of(run)).softmax(1).max().item()
    assert run.predict(images[:1])[0]["probability"] == pytest.approx(surest, abs=6e-5)
    netcarve.export_run(run, progress=False)
    assert (run.path / "model" / "model.onnx").read_bytes() == shipped
    assert "whose latency and test accuracy these are" in "\n".join(summaries.result(run.result, run.path))


def test_with_int8_and_no_test_the_summary_claims_no_accuracy_for_the_shipped_file():
    run = netcarve.search(shapes(100), epochs=2, max_macs="100k", int8=True, no_test=True, **QUIET)
    summary = "\n".join(summaries.result(run.result, run.path))
    assert "in int8" in summary and "`netcarve evaluate` measures its accuracy" in summary
    assert "accuracy these are" not in summary


@pytest.mark.parametrize("start", ["none", RESNET])
def test_a_named_teacher_teaches_and_labels_the_unlabelled_pictures(start, pictures, online, broken_up, method_alone):
    flags = {"teacher": write_dinov2("teacher.safetensors"), "unlabelled": write_unlabelled(), "pretrained": start}
    flags |= {"epochs": 6 if start == "none" else 3, "max_macs": "2M", **QUIET}
    shutil.copy(next(pictures.glob("*/*.png")), "unlabelled/copy.png")
    run = netcarve.search(pictures, **flags)
    selection = run.result["selection"]
    assert selection["teacher"]["source"] == str(Path("teacher.safetensors").absolute())
    assert selection["unlabelled"] == 40 and "Left out 1 unlabelled" in " ".join(run.warnings)
    assert run.accuracy["test"] > 0.8
    again, _ = broken_up(7, netcarve.search, pictures, out="again", resume="auto", **flags)
    assert weights(again.path) == weights(run.path)


def test_a_teacher_is_not_said_to_teach_a_network_that_is_all_frozen(pictures, online, monkeypatch, method_alone):
    monkeypatch.setattr(recipes, "frozen_options", lambda _: [(recipes.ALL_STAGES, 0)])
    teacher = write_dinov2("teacher.safetensors")
    run = netcarve.search(pictures, epochs=1, max_macs="6M", teacher=teacher, pretrained=RESNET, **QUIET)
    reasons = " ".join(run.result["selection"]["reasons"])
    assert "can only label pictures" in reasons and "teaches" not in reasons


def test_without_a_teacher_the_network_labels_the_unlabelled_pictures_itself(pictures, monkeypatch, method_alone):
    sizes = []
    training = Feed.training
    monkeypatch.setattr(Feed, "training", lambda feed, *more: sizes.append(len(feed)) or training(feed, *more))
    run = netcarve.search(pictures, epochs=4, max_macs="1M", unlabelled=write_unlabelled(), teacher="none", **QUIET)
    counts = run.result["samples"]
    guessed = run.result["selection"]["unlabelled"]
    assert 20 <= guessed <= 23 and sizes[-2:] == [counts["train"], counts["train"] + counts["validation"] + guessed]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"teacher": "professor"}, "no teacher 'professor'. Give dinov2-small"),
        ({"teacher": "dinov2-small"}, "download https://huggingface.co/facebook/dinov2-small"),
        ({"teacher": "resnet18", "method": "spos"}, "Only the method auto uses --teacher"),
        ({"unlabelled": "nowhere"}, "no folder .*nowhere"),
        ({"unlabelled": "."}, "no pictures in"),
        ({"method": "auto", "space": "darts"}, "no use for --space"),
        ({"int8": "yes"}, "must be True or False"),
        ({"pretrained": True}, "cannot be fetched"),
    ],
)
def test_flags_that_cannot_work_are_explained(flags, message):
    with pytest.raises(netcarve.InputError, match=message):
        netcarve.search(photos(24, 32), epochs=1, **flags, **QUIET)
    assert not Path("runs").exists()


def tried(run):
    lines = (run.path / "events.jsonl").read_text().splitlines()
    return [event for event in map(json.loads, lines) if event["event"] == "tried"]


def test_trials_show_that_weights_which_see_nothing_lose_to_none(monkeypatch, method_alone):
    blind = Path("weights", RESNET, "model.safetensors")
    blind.parent.mkdir(parents=True)
    tensors = load_file(write_resnet(blind))
    save_file(tensors | {"bn1.weight": torch.zeros(64), "bn1.bias": -torch.ones(64)}, blind)
    monkeypatch.setenv("NETCARVE_WEIGHTS", "weights")
    monkeypatch.setattr(portfolio, "scratch_has_a_chance", lambda *_: True)
    monkeypatch.setattr(trials, "_SHARE", 0.5)
    monkeypatch.setattr(trials.Trials, "can_afford", lambda *_: True)
    run = netcarve.search(shapes(200, (16, 16)), epochs=4, max_macs="4M", **QUIET)
    winner, loser, *_ = run.result["selection"]["tried"]
    assert winner["start"] == "scratch" and winner["trial_accuracy"] > 0.7 > loser["trial_accuracy"]
    assert winner["trial_loss"] < loser["trial_loss"] and loser["probe_error"] > 0.5  # its features are all zero
    assert run.result["space"] == "elastic" and run.result["selection"]["weights"] == [] and run.accuracy["test"] > 0.9
    assert sum(event["by"] == "trial" for event in tried(run)) == 2  # the loser's other rates are not worth the time


def test_trials_are_scored_on_every_class_of_folders_that_are_read_in_turn(pictures, online, monkeypatch, method_alone):
    scored = []
    outputs_for = trials.outputs_for

    def recording(network, feed, batch_size):
        scored.append(set(feed.split.labels))
        return outputs_for(network, feed, batch_size)

    monkeypatch.setattr(trials, "outputs_for", recording)
    monkeypatch.setattr(trials, "_MOST_HELD_OUT", 8)
    monkeypatch.setattr(trials.Trials, "can_afford", lambda *_: True)
    netcarve.search(pictures, epochs=1, max_macs="6M", **QUIET)
    assert scored and all(classes == {0, 1, 2} for classes in scored)


def test_a_limit_on_macs_is_met_by_fewer_pixels_where_that_is_enough(pictures, online, method_alone):
    run = netcarve.search(pictures, epochs=1, max_macs="12M", **QUIET)
    assert not all(candidate["is_pruned"] for candidate in run.result["selection"]["tried"])


def test_two_processes_share_the_probes(pictures, online, followers):
    run = netcarve.search(pictures, epochs=4, max_macs="2M", devices=2, pretrained="resnet18", **QUIET)
    assert run.result["selection"]["tried"][0]["is_pruned"] and run.accuracy["test"] > 0.8
    names = [(event["by"], event["start"], event["resolution"], event["end"]) for event in tried(run)]
    assert len(names) == len(set(names)) >= 2


def test_batch_norms_end_with_the_statistics_of_all_that_trained(pictures, monkeypatch, method_alone):
    """Those of the labelled pictures alone would favour the classes that are common among the unlabelled ones."""
    sizes = []
    monkeypatch.setattr(final, "recalibrate", lambda model, context, count: sizes.append(len(context.train)))
    run = netcarve.search(pictures, epochs=2, max_macs="1M", unlabelled=write_unlabelled(), teacher="none", **QUIET)
    counts = run.result["samples"]
    assert sizes == [counts["train"] + counts["validation"] + run.result["selection"]["unlabelled"]]
