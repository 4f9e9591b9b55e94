"""Users' own spaces, methods and searchers."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import torch
from support import ROOT, count_by_hooks, python, same_state, weights
from torch import nn
from torch.nn import functional as F

import netcarve
from netcarve import InputError
from netcarve.export.bundle import export, load_model
from netcarve.methods import SinglePath
from netcarve.space import BatchNorm2d, Conv2d, InputChoice, LayerChoice, Linear, Repeat, ValueChoice, activate, cost

EXAMPLES = ROOT / "examples"


def conv(kernel, outputs=6, stride=1):
    return nn.Sequential(nn.Conv2d(6, outputs, kernel, stride, kernel // 2), nn.BatchNorm2d(outputs), nn.ReLU())


class Mine(nn.Module):
    """Nested choices, a shared label, a choice that forward never calls, and a `view`."""

    def __init__(self):
        super().__init__()
        self.stem, width = nn.Conv2d(1, 6, 3, padding=1), ValueChoice([4, 8], "width")
        inner = LayerChoice({"small": conv(1), "large": conv(3)}, "size")
        self.first = LayerChoice({"nested": nn.Sequential(inner), "skip": nn.Identity()}, "first")
        self.more = Repeat(LayerChoice({"small": conv(1), "large": conv(3)}, "size"), (0, 1), "depth")
        self.join, self.unused = InputChoice(2, None), LayerChoice([conv(1), conv(3)])
        self.last = nn.Sequential(Conv2d(6, width, 3), BatchNorm2d(width), nn.AdaptiveMaxPool2d(2))
        self.head, self.loss = Linear(width * 4, 3), nn.CrossEntropyLoss()

    def forward(self, x):
        x = self.stem(x)
        x = self.last(self.join([x, self.more(self.first(x))]))
        return self.head(F.relu(x).view(x.size(0), -1))


def scores(folder):
    """Return the score of each candidate. These tell two supernets apart even if the same candidate wins."""
    events = map(json.loads, Path(folder, "events.jsonl").read_text().splitlines())
    return {event["id"]: event["score"] for event in events if event["event"] == "candidate"}


@pytest.fixture
def brief(quick):
    return quick | {"max_macs": None, "epochs": 8}


def run_shipped(folder, x):
    torch.save(x, "x.pt")
    shutil.copytree(folder, "shipped")
    script = "import sys; sys.modules['netcarve'] = None; import torch; from shipped.model import load; "
    done = python("-c", script + "torch.save(load()(torch.load('x.pt')), 'y.pt')")
    assert done.returncode == 0, done.stderr
    return torch.load("y.pt")


def test_a_module_is_searched_shipped_retrained_and_left_alone(shapes_npz, brief, broken_up):
    before, arguments = copy.deepcopy(space := Mine()), brief | {"max_macs": "60k"}
    run = netcarve.search(shapes_npz, space=space, **arguments)
    assert run.result["method"] == "spos" and run.accuracy["test"] > 0.9 and run.macs <= 60_000
    assert count_by_hooks(run.model, (1, 12, 12)) == (run.params, run.macs)
    same_state(space, before)
    x = torch.rand(5, 1, 12, 12)
    torch.testing.assert_close(run_shipped(run.path / "model", x), run.model(x))
    assert netcarve.train(shapes_npz, run.path, space=Mine, **brief | {"epochs": 1}).architecture == run.architecture

    with pytest.raises(InputError, match="given from Python, as Mine"):
        broken_up(
            50,
            lambda: (
                netcarve.resume("again")
                if Path("again").exists()
                else netcarve.search(shapes_npz, space=space, out="again", **arguments)
            ),
        )
    again, _ = broken_up(50, netcarve.resume, "again", space=space, progress=False)
    assert weights(again.path) == weights(run.path)


def test_a_class_without_a_source_file_works_and_a_small_space_is_exhausted(shapes_npz, brief):
    cell = {"nn": nn, "LayerChoice": LayerChoice, "__name__": "__main__"}
    exec("""
class Net(nn.Module):
    def __init__(self, classes):
        super().__init__()
        inner = LayerChoice([nn.ReLU(), nn.Tanh()], "inner")
        self.op = LayerChoice({"a": nn.Identity(), "b": inner}, "outer")
        self.conv, self.head = nn.Conv2d(1, 8, 5), nn.Linear(8, classes)
    def forward(self, x):
        return self.head(self.op(self.conv(x)).amax((2, 3)))
""", cell)  # fmt: skip
    run = netcarve.search(shapes_npz, space=cell["Net"], **brief)
    assert run.result["candidates"] == 3 and run.accuracy["test"] > 0.6 and (run.path / "model/graph.json").exists()


class Picky(nn.Module):
    def __init__(self, on_values=False):
        super().__init__()
        self.op, self.on_values = LayerChoice([nn.Conv2d(1, 3, k, padding="same") for k in (3, 5)]), on_values

    def forward(self, x):
        if (x.mean() if self.on_values else x.shape[2]) > 4:
            x = x * 2
        return self.op(x).amax((2, 3))


def test_code_that_cannot_be_traced_ships_as_a_program_with_the_reason(shapes_npz, brief):
    run = netcarve.search(shapes_npz, space=Picky, **brief | {"epochs": 2})
    assert any("torch.export program" in text and "test_own_code.py, line" in text for text in run.warnings)
    x = torch.rand(1, 1, 12, 12)
    torch.testing.assert_close(run_shipped(run.path / "model", x), netcarve.open_run(run.path).model(x))
    assert (run.params, run.macs) in [(30, 27 * 144), (78, 75 * 144)]


def test_names_and_operations_of_any_kind_become_safe_source():
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.parts = nn.ModuleDict({'3x3 "); import os #': nn.Conv2d(2, 4, 3), "3x3-import os": nn.GroupNorm(2, 4)})
            self.input, self.scale = nn.PReLU(), nn.Parameter(torch.rand(4))
            self.register_buffer("order", torch.tensor([3, 0, 1, 2]))

        def forward(self, x):
            for part in self.parts.values():
                x = self.input(part(x))
            n, c, *_ = x.shape[0], x.shape[1]
            x = F.interpolate(x[:, self.order], scale_factor=2.0, mode="nearest")[..., 1::2, :-1].reshape(n, c, -1)
            return (1 - (-x) ** 2).mean(dim=-1) * self.scale, x

    model, x = Odd(), torch.rand(3, 2, 6, 6)
    export(Path("model"), model, [0, 0], [1, 1], list("abcd"), x[:2])
    assert "import os" not in Path("model/model.py").read_text() and not Path("model/model.pt2").exists()
    torch.testing.assert_close(load_model(Path("model"))(x), model(x)[0])


def headed(*layers):
    return nn.Sequential(nn.Conv2d(1, 6, 1), *layers, nn.Conv2d(6, 3, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"space": headed(LayerChoice({"a": conv(1), "b": conv(3, 5)}, "op"))},
            "of 'op' disagree.*'a' gives 6x12x12; 'b' gives 5x12x12",
        ),
        (
            {"space": headed(LayerChoice([conv(1), conv(3, 6, 2)], "op")), "method": "darts"},
            "0 gives 6x12x12; 1 gives 6x6x6",
        ),
        ({"space": nn.Sequential(LayerChoice([nn.Conv2d(3, 3, 1)]))}, "'0'|On pictures of 1x12x12"),
        ({"space": nn.Sequential(nn.Flatten(), nn.Linear(144, 10))}, "gives 10 scores for 3 classes"),
        (
            {"space": headed(LayerChoice([*map(conv, [1] * 8), LayerChoice([*map(conv, [1] * 7), conv(1, 5)], "in")]))},
            "of 'in' disagree",
        ),
        (
            {"space": headed(Repeat([conv(3, 6, 2)], (0, 1))), "method": "darts"},
            "through all the candidates at once failed",
        ),
        ({"space": headed()}, "no choice to make"),
        ({"space": Mine, "max_macs": 1000}, "The least has"),
        ({"space": Picky(on_values=True)}, "neither as code"),
        ({"space": lambda size: 1}, "needs 'size'"),
        ({"space": lambda: 1 / 0}, r"test_own_code.py, line \d+: ZeroDivisionError"),
        ({"space": "absent.py:build"}, "no file"),
        ({"space": f"{EXAMPLES}/own_space.py:make"}, "It defines: unit, Block, build"),
        ({"method": dict}, "derives from netcarve.methods.Method"),
        ({"method": "darts", "searcher": "random"}, "no use for --searcher"),
    ],
)
def test_a_faulty_part_is_refused_before_training(options, message, shapes_npz, brief):
    with pytest.raises(InputError, match=message):
        netcarve.search(shapes_npz, out="run", **brief | options)
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"wide": 4}, "no choice 'wide'. Its labels are"),
        ({"width": None}, r"'width' is missing. Allowed: \[4, 8\]"),
        ({"depth": 2}, r"'depth' is 2. Allowed: \[0, 1\]"),
        ({"join": [0, 2]}, r"'join' is \(0, 2\)"),
    ],
)
def test_a_faulty_architecture_file_is_named_with_what_is_allowed(change, message, shapes_npz, brief):
    values = {"first": "skip", "size": "small", "depth": 0, "join": [1, 0], "unused": 0, "width": 4} | change
    Path("arch.json").write_text(json.dumps({key: value for key, value in values.items() if value is not None}))
    with pytest.raises(InputError, match=message):
        netcarve.train(shapes_npz, "arch.json", space=Mine, **brief)
    with pytest.raises(InputError, match="Give the space that it is from"):
        netcarve.train(shapes_npz, "arch.json", **brief)


@pytest.mark.unabridged  # as the other process is
def test_the_examples_run_together_from_the_command_line_and_resume(shapes_npz, brief, broken_up):
    parts = {
        "space": "own_space.py:build",
        "method": "own_method.py:TakingTurns",
        "searcher": "own_searcher.py:Climber",
    }
    parts = {what: f"{EXAMPLES}/{name}" for what, name in parts.items()}
    flags = [f"--{what}={name}" for what, name in parts.items()]
    done = python(
        "-m",
        "netcarve",
        "search",
        shapes_npz,
        *flags,
        "--set",
        "channels=4",
        "--set=repeats=2",
        "--epochs=6",
        "--device=cpu",
    )
    assert done.returncode == 0 and "stage3.odd" in done.stdout, done.stderr
    options = {"channels": 4, "repeats": 2}
    again, _ = broken_up(
        29, netcarve.search, shapes_npz, **parts, options=options, out="again", resume="auto", **brief | {"epochs": 6}
    )
    assert scores(again.path) == scores("runs/shapes")
    assert weights(again.path) == weights("runs/shapes")
    found = map(json.loads, (again.path / "events.jsonl").read_text().splitlines())
    scored = [event["architecture"] for event in found if event["event"] == "candidate"]
    assert all(any(sum(a[k] != b[k] for k in a) == 1 for b in scored[:n]) for n, a in enumerate(scored) if n >= 4)


def test_a_methods_own_paths_are_the_ones_trained(shapes_npz, brief):
    class Stubborn(SinglePath):
        def path(self, dice):
            return {"op": 1}

    space = headed(LayerChoice([conv(1), conv(3)], "op"))
    run = netcarve.search(shapes_npz, space=space, method=Stubborn, **brief | {"epochs": 1})
    trained = torch.load(run.path / "checkpoints/supernet.pt")["state"]["model"]
    names = [f"1.candidates.{index}.0.weight" for index in (0, 1)]
    assert [torch.equal(trained[name], space.state_dict()[name]) for name in names] == [True, False]


def test_pdarts_copes_with_nested_choices_and_with_labels_that_depend_on_depth(shapes_npz, brief):
    def build(layers=2):
        def nested():
            return LayerChoice([LayerChoice([nn.ReLU(), conv(1)]) for _ in range(4)])

        return headed(*(nested() for _ in range(layers)))

    run = netcarve.search(shapes_npz, space=build, method="pdarts", **brief | {"epochs": 1})
    assert len(run.architecture) == 10 and any("prune but do not grow" in text for text in run.warnings)


def test_a_number_among_numbered_candidates_is_no_index_and_a_stray_key_is_named():
    model = nn.Sequential(LayerChoice({3: nn.ReLU(), 5: nn.Tanh()}, "k"), LayerChoice([nn.ReLU(), nn.Tanh()], "l"))
    for values, message in [({"k": 1, "l": 0}, "'k' is 1"), ({"k": 3, "LayerChoice9": 0}, "no choice 'LayerChoice9'")]:
        with pytest.raises(InputError, match=message):
            activate(model, values)


def test_attention_is_counted():
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    assert cost(layer, (64, 4)).macs == 64 * (4 * 4 * 4 + 2 * 4 * 8) + 2 * 64 * 64 * 4
