"""Checks of a search: by training, by a table, and by its own scores."""

import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import shapes

import netcarve
from netcarve import InputError
from netcarve.bench.table import read_table
from netcarve.display import checks
from netcarve.job import statistics
from netcarve.job.commands import ranking
from netcarve.job.commands.trials import Trials
from netcarve.job.commands.verify import conclusions
from netcarve.limits import Limits
from netcarve.models.macro import MacroSpace
from netcarve.models.space import Shapes


def test_kendalls_tau_and_students_t_are_the_textbooks():
    assert statistics.kendall([12, 2, 1, 12, 2], [1, 4, 7, 1, 0]) == pytest.approx(-0.47140452)
    assert statistics.kendall([-np.inf, -np.inf, 1], [1, 2, 3]) == pytest.approx(2 / 6**0.5)
    assert statistics.kendall([1, 1, 1], [1, 2, 3]) is None
    for degrees_of_freedom, t in {2: 4.303, 3: 3.182, 10: 2.228, 100: 1.984}.items():
        sample = np.linspace(0.4, 0.6, degrees_of_freedom + 1)
        difference, (_, high) = statistics.gain(sample, [0.5, 0.5], 10**12)  # a constant baseline adds no freedom
        assert (high - difference) / (sample.std(ddof=1) / len(sample) ** 0.5) == pytest.approx(t, rel=0.01)


def test_the_intervals_cover_the_truth_about_as_often_as_they_claim():
    random, gains, taus = np.random.default_rng(0), [], []
    for _ in range(400):
        gains.append(statistics.gain(random.normal(0.8, 0.01, 3), random.normal(0.8, 0.03, 8), 10**6)[1])
        x, noise = random.normal(size=(2, 12))
        taus.append(statistics.kendall_interval(statistics.kendall(x, x + noise), 12))  # a correlation of 0.707
    for truth, intervals in ((0, gains), (0.5, taus)):
        assert 0.91 < np.mean([low <= truth <= high for low, high in intervals]) < 0.99


@pytest.mark.parametrize(
    ("own", "words"),
    [(0.95, "beat random networks of like cost by 15.0 points"), (0.81, "within noise"), (0.6, "did worse")],
)
def test_the_verdict(own, words):
    trials = [{"picked": True, "score": None, "accuracy": own}] * 3
    trials += [
        {"picked": False, "score": score, "accuracy": 0.8 + score / 100, "relative_cost": 0.9}
        for score in (-2, -1, 0, 1, 2)
    ]
    found = conclusions(trials, 1000)
    assert words in found["verdict"] and found["tau"] == 1 > found["tau_interval"][0]
    assert (
        "0.5 to 0.9 times its pick's cost"
        in conclusions([*trials, trials[-1] | {"relative_cost": 0.5}], 1000)["verdict"]
    )


def test_verify_trains_networks_of_like_cost_and_carries_on_where_it_stopped(finished, monkeypatch, capsys):
    run, accuracy, calls = shutil.copytree(finished.path, "run"), Trials.accuracy, itertools.count(1)

    def stopping(*arguments):
        if next(calls) == 4:
            raise KeyboardInterrupt
        return accuracy(*arguments)

    monkeypatch.setattr(Trials, "accuracy", stopping)
    with pytest.raises(KeyboardInterrupt):
        netcarve.verify_run(run, epochs=1, networks=4)
    found = netcarve.verify_run(run, epochs=1, networks=4)
    own, others = ([t for t in found["trials"] if t["picked"] == picked] for picked in (True, False))
    assert (
        next(calls) == 9
        and (len(own), len(others)) == (3, 4)
        and found == json.loads(Path("run/verify.json").read_text())
    )
    assert all(t["architecture"] == dict(finished.architecture) for t in own)
    assert all(finished.macs / 1.25 <= t["macs"] <= 300_000 and t["score"] is not None for t in others)
    assert found["gain"] == pytest.approx(
        np.mean([t["accuracy"] for t in own]) - np.mean([t["accuracy"] for t in others])
    )
    assert capsys.readouterr().out.splitlines()[-1] == found["verdict"]
    assert "like cost" in Path("run/report.html").read_text()
    with pytest.raises(InputError, match="Give at least"):
        netcarve.verify_run(run, time=0.5)


def test_a_search_of_noise_says_so_and_a_training_has_nothing_to_verify(quick):
    images, labels = shapes(400)
    data = np.random.default_rng(0).integers(0, 255, images.shape, np.uint8), labels
    run = netcarve.search(data, **quick | {"epochs": 1})
    assert any("scores are near chance" in text or "scores are flat" in text for text in run.warnings)
    with pytest.raises(InputError, match="Give it again"):
        netcarve.verify_run(run, epochs=1)
    with pytest.raises(InputError, match="no search to check"):
        netcarve.verify_run(netcarve.train(data, run.path, **quick | {"epochs": 1}), epochs=1, data=data)


def test_a_good_search_does_not_warn(finished):
    assert not [text for text in finished.warnings if "scores are" in text]


def test_a_run_is_scored_by_a_table(shapes_npz):
    """In this table a network is as good as it is large, so the largest one is the best and MACs rank it perfectly."""
    space = MacroSpace(Shapes((1, 12, 12), 3), Limits(), {"channels": 2})
    costs = {
        code: space.cost(space.resolve(space.info.from_code(code)))
        for code in map("".join, itertools.product("012", repeat=8))
    }
    rows = [f"{code},{cost.macs / 2000},{cost.params},{cost.macs}" for code, cost in costs.items()]
    Path("table.csv").write_text("\n".join(["arch,test_acc_mean,params,flops", *rows]))
    options = {"channels": 2, "share": 1, "evaluations": 12}
    run = netcarve.search(
        shapes_npz, space="macro", method="macs", options=options, max_macs="90k", epochs=1, progress=False
    )
    facts = ranking.against_table(str(run.path), read_table("table.csv"), None, 30)
    within = [cost.macs for cost in costs.values() if cost.macs <= 90_000]
    assert (facts["accuracy"], facts["networks"], facts["largest"]) == (
        run.macs / 2000,
        len(within),
        max(within) / 2000,
    )
    assert (
        facts["better"] == sum(macs > run.macs for macs in within) / len(within)
        and facts["tau"] == facts["macs_tau"] == 1
    )
    assert run.result["code"] in checks.against_table(facts)[1]
