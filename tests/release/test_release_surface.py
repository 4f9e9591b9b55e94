"""What was public at fee178d stays as it was. Additions pass, and removals and changes fail."""

import importlib
import random
import signal

import pytest
import torch
import user_code
from release_support import RELEASE, commands, json_keys, parameters, prepare_json_commands, read_json, resolve

import netcarve
from netcarve.methods import find_best

SURFACE = read_json(RELEASE, "surface.json")


def breaks_callers(old, new):
    """Return whether some call that fits the parameters `old` means something else, or nothing, under `new`."""
    positional = [parameter for parameter in old if parameter.split()[1].startswith("positional")]
    if new[: len(positional)] != positional:
        return True
    if "* var_positional" in old and new[len(positional) :][:1] != ["* var_positional"]:
        return True
    by_keyword = {parameter.replace("positional_or_keyword", "keyword_only") for parameter in new}
    is_missing = any(parameter not in by_keyword for parameter in old[len(positional) :])
    required = [parameter for parameter in new if len(parameter.split()) == 2 and not parameter.startswith("*")]
    return is_missing or any(parameter not in old for parameter in required)


@pytest.mark.parametrize(
    ("new", "breaks"),
    [
        (lambda a, b=1, *, c=2: 0, False),
        (lambda a, b=1, d=0, *, e=0, c=2: 0, False),
        (lambda a, d=0, b=1, *, c=2: 0, True),
        (lambda x, b=1, *, c=2: 0, True),
        (lambda a, *, b=1, c=2: 0, True),
        (lambda a, b=1, *, c=3: 0, True),
        (lambda a, b=1, *, c=2, d: 0, True),
        (lambda a, b=1: 0, True),
    ],
)
def test_the_comparison_of_parameters(new, breaks):
    assert breaks_callers(parameters(lambda a, b=1, *, c=2: 0), parameters(new)) == breaks


def test_every_name_is_there_with_its_parameters():
    problems = []
    for name, old in SURFACE["python"].items():
        module, _, attribute = name.partition(":")
        try:
            thing = resolve(name)
        except (ImportError, AttributeError):
            problems.append(f"{name} is gone")
            continue
        is_exported = attribute.split(".")[0] in getattr(importlib.import_module(module), "__all__", [attribute])
        if not is_exported:
            problems.append(f"{name} has left __all__")
        if old is not None and breaks_callers(old, parameters(thing)):
            problems.append(f"{name} took {old}, and takes {parameters(thing)}")
    assert not problems, "\n".join(problems)


@pytest.mark.parametrize("name", SURFACE["commands"])
def test_every_command_has_its_arguments_and_flags(name):
    old = SURFACE["commands"][name]
    new = commands()[name]
    count = len(old["arguments"])
    assert new["arguments"][:count] == old["arguments"]
    assert {flag: new["flags"].get(flag) for flag in old["flags"]} == old["flags"]
    added = new["arguments"][count:] + [about for flag, about in new["flags"].items() if flag not in old["flags"]]
    assert not any(about["required"] for about in added)


@pytest.fixture(scope="module")
def json_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("json")
    prepare_json_commands(folder)
    return folder


@pytest.mark.parametrize("command", SURFACE["json"])
def test_every_json_key_is_printed(command, json_folder, monkeypatch):
    monkeypatch.chdir(json_folder)
    assert set(SURFACE["json"][command]) - json_keys(command) == set()


def test_a_method_and_a_searcher_written_for_the_release_run_and_resume(shapes_npz):
    steps = []
    proposals = []
    stops = []

    class Watched(user_code.Climber):
        def candidates(self, scores, dice):
            assert isinstance(dice, random.Random) and self.evaluations == 6 and callable(self.cost)
            assert {label: list(values) for label, values in self.options.items()} == options
            proposals.append(len(scores))
            return super().candidates(scores, dice)

    class Stopping(user_code.TakingTurns):
        searcher = Watched

        def path(self, dice):
            assert isinstance(dice, random.Random) and isinstance(self.model, torch.nn.Module)
            assert {label: list(values) for label, values in self.choices.items()} == options
            assert self.options["uniform_every"] == 5
            self.drawn = super().path(dice)
            return self.drawn

        def after_step(self, path, loss):
            super().after_step(path, loss)
            assert dict(path) == dict(self.drawn)
            steps.append((self.step, self.fraction, dict(path), float(self.state["total_loss"])))
            if self.step in stops:
                signal.raise_signal(signal.SIGINT)

    options = dict.fromkeys("ab", ["k1", "k3", "skip"])  # noqa: RUF024
    arguments = {"space": user_code.build, "method": Stopping, "device": "cpu", "progress": False}
    request = {"epochs": 1, "options": {"uniform_every": 5, "evaluations": 6, "share": 1}}
    whole = netcarve.search(shapes_npz, out="whole", **arguments, **request)
    unbroken = steps.copy()
    assert len(steps) > 4 and proposals == [0, 2, 4]
    assert [step[:2] for step in steps] == [(n, pytest.approx(n / len(steps))) for n in range(1, len(steps) + 1)]
    assert sorted(path["a"] for _, _, path, _ in steps[1:4]) == options["a"]

    steps.clear()
    stops.append(2)
    with pytest.raises(KeyboardInterrupt):
        netcarve.search(shapes_npz, out="broken", **arguments, **request)
    resumed = netcarve.resume("broken", **arguments)
    assert steps == unbroken and resumed.front == whole.front


def test_a_searcher_written_for_the_release_searches_any_score():
    options = {"x": range(5), "y": range(5)}
    best = find_best(options, lambda one: one["x"] - one["y"], evaluations=22, searcher=user_code.Climber)
    assert dict(best) == {"x": 4, "y": 0}
