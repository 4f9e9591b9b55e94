"""The legacy NNI interface."""

import copy
import json
import logging
import runpy
from collections import Counter, OrderedDict
from pathlib import Path

import pytest
import torch
from support import ROOT, batches, python, same_state, sgd
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import netcarve
from netcarve import space
from netcarve.compat import nni
from netcarve.compat.nni.mutables import InputChoice, LayerChoice, MutableScope
from netcarve.models import genotype


class Node(MutableScope):
    def __init__(self):
        super().__init__("node")
        self.ops = nn.ModuleList(
            LayerChoice(OrderedDict(conv=nn.Conv2d(4, 4, 3, padding=1), skip=nn.Identity(), tanh=nn.Tanh()), key=key)
            for key in "abc"
        )
        self.switch = InputChoice(choose_from=list("abc"), n_chosen=2, key="switch")

    def forward(self, x):
        return self.switch([op(x) for op in self.ops])


def net():
    first = LayerChoice([nn.Conv2d(1, 4, k, padding=k // 2) for k in (1, 3, 5, 7)], key="first")
    return nn.Sequential(first, Node(), nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(4, 3))


def accuracy(output, target):
    return {"acc": (output.argmax(1) == target).float().mean().item()}


def test_keys_names_and_state_dict_keys_are_nnis():
    one, two = LayerChoice([nn.ReLU(), nn.Linear(1, 1)]), InputChoice(2)
    assert two.key == f"InputChoice{int(one.key.removeprefix('LayerChoice')) + 1}" and one.names == ["0", "1"]
    assert {"0.2.weight", "1.ops.0.conv.bias"} <= set(net().state_dict())
    del one[0]
    assert (len(one), one.names, one["1"]) == (1, ["1"], one[0])
    with pytest.raises(ValueError, match="no mutator"):
        one(torch.ones(1))
    mutator = nni.RandomMutator(model := net())
    with pytest.raises(ValueError, match="reset"):
        model(torch.ones(1, 1, 2, 2))
    with pytest.raises(RuntimeError, match="mutator already"):
        nni.RandomMutator(model)
    assert [m.key for m in mutator.mutables] == ["first", "node", "a", "b", "c", "switch"]
    assert not list(mutator.parameters())


@pytest.mark.parametrize(
    ("mask", "reduction", "expected"),
    [
        ([True, False, True], "sum", [5]),
        ([0.5, 0.0, 2.0], "sum", [8.5]),
        ([True, True, False], "mean", [1.5]),
        ([False, True, True], "concat", [2, 4]),
        ([False] * 3, "sum", None),
    ],
)
def test_masks(mask, reduction, expected):
    mutator = nni.Mutator(choice := InputChoice(3, reduction=reduction, return_mask=True, key="k"))
    mutator._cache = {"k": torch.tensor(mask)}
    output, returned_mask = choice([torch.full((1, 1), value) for value in (1.0, 2.0, 4.0)])
    assert (None if output is None else output.flatten().tolist(), returned_mask.tolist()) == (expected, mask)


FILES = {
    "masks": {
        "first": [False, False, True, False],
        "a": [True, False, False],
        "b": [False] * 3,
        "c": [0.0, 0.0, 1.0],
        "switch": [True, False, True],
    },
    "readable": {"first": 2, "a": "conv", "b": [], "c": "tanh", "switch": ["a", "c"]},
    "trial": {
        "first": {"_value": "2", "_idx": 2},
        "a": {"_value": "conv", "_idx": 0},
        "b": 1,
        "c": 2,
        "switch": {"_value": ["a", "c"], "_idx": [0, 2]},
    },
    "v2": {"first": "2", "a": "conv", "b": "skip", "c": "tanh", "switch": [2, 0]},
    "v3": {f"global/{n}": value for n, value in enumerate([2, "conv", "skip", "tanh", [0, 2]], 8)},
}


@pytest.mark.parametrize("form", FILES)
def test_every_generations_file_fixes_a_legacy_model_and_activates_a_space(form):
    Path("arch.json").write_text(json.dumps(FILES[form]))
    direct, x = copy.deepcopy(model := net()), torch.randn(2, 1, 6, 6)
    hidden = model[0][2](x)
    expected = model[2:](model[1].ops[0]["conv"](hidden) + hidden.tanh())
    assert nni.apply_fixed_architecture(model, "arch.json").export()["switch"] == ["a", "c"]
    assert "0.weight" in model.state_dict() and torch.equal(model(x), expected)
    assert torch.equal(space.extract(direct, space.Architecture.load("arch.json"))(x), expected)


@pytest.mark.parametrize(
    ("change", "message"), [({"first": 4}, "Allowed: 0 to 3"), ({"a": "relu"}, "'conv'"), ({"z": 0}, "has 'z'")]
)
def test_a_faulty_file_is_refused(change, message):
    with pytest.raises(RuntimeError, match=message):
        nni.apply_fixed_architecture(net(), FILES["readable"] | change)


def test_nnis_darts_files_are_genotypes():
    cells, hub, example = genotype("PDARTS"), {}, {}
    for cell in ("normal", "reduce"):
        for index, (name, source) in enumerate(getattr(cells, cell)):
            node = index // 2 + 2
            hub |= {
                f"{cell}/op_{node}_{index % 2}": name,
                f"{cell}/input_{node}_{index % 2}": [source] if index % 2 else source,
            }
            example = {f"{cell}_n{node}_p{p}": [] for p in range(node)} | example
            example[f"{cell}_n{node}_p{source}"] = name.replace("_pool_3x3", "pool").replace("_", "")
            example.setdefault(f"{cell}_n{node}_switch", []).append(f"{cell}_n{node}_p{source}")
    assert genotype(hub) == genotype(example) == cells


def test_the_flops_bins_are_drawn_alike():
    model = nn.Sequential(*(LayerChoice([nn.ReLU(), nn.Tanh()]) for _ in range(6)))

    def flops(masks):
        return sum(int(mask[1]) for mask in masks.values())

    mutator = nni.SPOSSupernetTrainingMutator(model, flops, 0.5, 3.5, 3)
    counts = Counter(flops(mutator.sample_search()) for _ in range(450))
    assert set(counts) == {1, 2, 3} and min(counts.values()) > 120  # left alone, they would be 6 : 15 : 20


def test_the_spos_trainer_equals_a_plain_loop():
    plain, data = copy.deepcopy(model := net()), batches()
    optimizer, plain_optimizer, mutator = sgd(model), sgd(plain), nni.RandomMutator(plain)
    schedulers = [torch.optim.lr_scheduler.StepLR(each, 1, 0.5) for each in (optimizer, plain_optimizer)]
    callbacks = [nni.LRSchedulerCallback(schedulers[0]), nni.ModelCheckpoint("out"), nni.ArchitectureCheckpoint("out")]
    trainer = nni.SPOSSupernetTrainer(
        model, F.cross_entropy, accuracy, optimizer, 2, data, data[:1], None, 64, 4, "cpu", 1, callbacks
    )
    torch.manual_seed(1)
    trainer.train()
    torch.manual_seed(1)
    for _ in range(2):
        for x, y in data:
            plain_optimizer.zero_grad()
            mutator.reset()
            F.cross_entropy(plain(x), y).backward()
            plain_optimizer.step()
        schedulers[1].step()
        mutator.reset()  # for the validation batch
        exported = mutator.export()
    same_state(model, plain, rtol=1e-4, atol=1e-6)
    assert json.loads(Path("out/epoch_1.json").read_text()) == exported and trainer.meters.loss.count == 1
    torch.testing.assert_close(torch.load("out/epoch_1.pth.tar"), model.state_dict())


@pytest.mark.parametrize("unrolled", [False, True])
def test_the_darts_trainer_finds_a_planted_operation(unrolled):
    x = torch.randn(128, 3)
    model = nn.Sequential(
        LayerChoice(OrderedDict(blank=nn.Threshold(1e9, 0.0), skip=nn.Identity()), key="op"), nn.Linear(3, 3)
    )
    # A head that began by pointing the wrong way would teach DARTS to silence its input.
    nn.init.zeros_(model[1].weight)
    data = TensorDataset(x, x.argmax(1))
    trainer = nni.DartsTrainer(
        model, F.cross_entropy, accuracy, sgd(model), 6, data, data, None, 16, 0, "cpu", None, None, 0.05, unrolled
    )
    trainer.train()
    trainer.export("arch.json")
    assert json.loads(Path("arch.json").read_text()) == {"op": "skip"} and trainer.meters["acc"].avg > 0.8
    assert trainer.mutator.choices["op"].softmax(0)[1] > 0.5


def test_the_darts_mutator_keeps_the_strongest_edges():
    mutator = nni.DartsMutator(net())
    for key, logits in {"first": [0, 0, 0, 1, 5], "a": [0, 2, 0, 0], "b": [3, 0, 0, 9], "c": [0, 0, 1, 0]}.items():
        mutator.choices[key].data = torch.tensor(logits).float()
    assert mutator.export() == {"first": 3, "a": "skip", "b": [], "c": "tanh", "switch": ["a", "c"]}


def test_evolution_runs_legacy_trials_under_a_limit():
    def build():
        return nn.Sequential(*(LayerChoice([nn.Softshrink(k) for k in (0.0, 1.0, 2.0)], key=key) for key in "abcdef"))

    def trial():
        nni.get_and_apply_next_architecture(model := build())
        nni.report_final_result(-model(torch.tensor(100.0)).item())

    class Limited(nni.SPOSEvolution):
        def _is_legal(self, cand):
            return super()._is_legal(cand) and cand["a"]["_idx"] < 2

    best = Limited(8, 3, 10, 0.2, 5, 5).run(trial, build())
    assert [entry["_idx"] for entry in best.values()] == [1, 2, 2, 2, 2, 2]
    assert json.loads(Path("checkpoints/009_000.json").read_text())["a"] == [False, True, False]


def test_the_meters_print_as_nnis():
    meters = nni.AverageMeterGroup()
    meters.update({"acc": 0, "loss": 3})
    meters.update({"acc": 0.5, "loss": 1})
    assert str(meters) == "acc 0.500000 (0.250000)  loss 1.000000 (2.000000)"
    assert meters.summary() == "acc: 0.250000  loss: 2.000000"


@pytest.mark.parametrize("method", ["spos", "darts"])
def test_a_legacy_model_is_a_space_for_netcarve_search(method, shapes_npz, quick):
    run = netcarve.search(shapes_npz, space=net(), method=method, **quick)
    nni.apply_fixed_architecture(model := net(), run.path / "architecture.json")
    assert run.accuracy["test"] > 0.6 and model(torch.rand(1, 1, 12, 12)).shape == (1, 3)


def test_the_example_script(capsys, monkeypatch):
    log = logging.getLogger("netcarve.compat.nni")
    monkeypatch.setattr(log, "handlers", [])  # as in a script that has not set logging up
    monkeypatch.setattr(log, "propagate", False)
    runpy.run_path(str(ROOT / "examples" / "legacy_nni.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "Epoch [3/3] Step [51/54]" in printed
    assert float(printed.split("accuracy ")[1][:5]) > 0.7


def keyless():
    convs = [nn.Conv2d(1, 3, kernel, padding=kernel // 2) for kernel in (3, 5, 7, 1)]
    return nn.Sequential(LayerChoice(convs), LayerChoice([nn.ReLU(), nn.Tanh()]), nn.AdaptiveMaxPool2d(1), nn.Flatten())


@pytest.mark.parametrize("method", ["spos", "pdarts"])
def test_a_factory_of_keyless_mutables_has_the_same_keys_every_time(method, shapes_npz, quick):
    run = netcarve.search(shapes_npz, space=keyless, method=method, **quick | {"epochs": 2})
    assert list(run.architecture) == ["LayerChoice1", "LayerChoice2"]


def test_numbered_keys_go_by_the_order_of_making_even_if_they_overlap():
    first, second = (LayerChoice([nn.ReLU(), nn.Tanh(), nn.Sigmoid()]) for _ in range(2))
    number, model = int(first.key.removeprefix("LayerChoice")), nn.Sequential(second, first)
    nni.apply_fixed_architecture(model, {f"LayerChoice{number - 1}": 1, first.key: 2})
    assert [type(layer) for layer in model] == [nn.Sigmoid, nn.Tanh]


def test_a_tuner_may_count_with_a_model_of_its_own_and_score_on_its_calibration_batches():
    class Counting(nni.SPOSEvolution):
        def _is_legal(self, cand):
            return cand[self.model[0].key]["_idx"] > 0

    model, data, found = nn.Sequential(nn.BatchNorm2d(1), keyless()), batches(), []
    for held in (data, copy.deepcopy(data)):
        (tuner := Counting(1, 2, 3)).model = keyless()
        tuner.search(model, data, held)
        found.append(tuner.scores)
    assert found[0] == found[1] and len(found[0]) == 6


def learnable(count):
    x = torch.randn(count, 1, 6, 6)
    return TensorDataset(x, (x.mean((1, 2, 3)) > 0).long())


def test_pdarts_drops_the_weakest_and_exports_masks_over_all_candidates():
    depths, left = [], []

    def create(layers):
        depths.append(layers)
        model = net()
        return model, nn.CrossEntropyLoss(), sgd(model), None

    class Favour(nni.Callback):
        def on_epoch_begin(self, epoch):
            left.append(self.model[0].names)
            self.mutator.choices["first"].data[:-1] = torch.tensor(
                [[2.0, 0, 3, 1], [0, 2, 1], [0, 1]][epoch][: len(left[-1])]
            )

    callbacks = [Favour(), nni.ArchitectureCheckpoint("found")]
    data = learnable(8)
    nni.PdartsTrainer(create, 5, accuracy, 1, data, data, [0, 6, 12], [1, 1, 1], workers=0, callbacks=callbacks).train()
    assert depths == [5, 11, 17] and left == [["0", "1", "2", "3"], ["0", "2", "3"], ["2", "3"]]
    nni.apply_fixed_architecture(model := net(), "found/epoch_2.json")
    assert model[0].kernel_size == (7, 7) and model(data.tensors[0]).shape == (8, 3)
    with pytest.raises(netcarve.InputError, match="Drop fewer"):
        nni.PdartsTrainer(create, 5, accuracy, 1, data, data, workers=0).train()


class Skips(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.skips = net(), InputChoice(3, key="skips")

    def forward(self, x):
        self.skips([x, x, x])
        scores = self.body(x)
        return (scores, 2 * scores) if self.training else scores


def test_enas_learns_what_is_rewarded_and_keeps_skips_near_their_target():
    model, data = Skips(), learnable(20)
    before = model.body[4].weight.detach().clone()
    mutator = nni.EnasMutator(model, lstm_size=8, skip_target=0.1, tanh_constant=2.5)

    def reward(outputs, targets):
        return float(mutator.status()["first"][2])

    options = {"child_steps": 3, "mutator_steps": 25, "mutator_steps_aggregate": 4, "mutator_lr": 0.1, "workers": 0}
    nni.EnasTrainer(model, F.cross_entropy, accuracy, reward, sgd(model), 1, data, data, mutator, **options).train()
    with torch.no_grad():
        drawn = [mutator.sample_final() for _ in range(60)]
    assert sum(masks["first"][2] for masks in drawn) > 50 and all(masks["switch"].sum() == 2 for masks in drawn)
    assert 0.02 < torch.stack([masks["skips"] for masks in drawn]).float().mean() < 0.2
    assert not torch.equal(before, model.body[4].weight)


def test_an_old_scripts_views_and_cuda_calls_work():
    def top_two(outputs, targets):
        return {"top2": outputs.topk(2).indices.t().eq(targets)[:2].view(-1).float().sum().item()}

    with pytest.raises(RuntimeError, match="view"):
        top_two(torch.randn(8, 3), torch.zeros(8))
    model = net()
    trainer = nni.SPOSSupernetTrainer(model, F.cross_entropy, top_two, sgd(model), 1, batches(), batches())
    trainer.train()
    assert trainer.meters.top2.avg > 0
    script = "import netcarve.compat.nni.old_pytorch, torch; print(torch.eye(2, 3).cuda().t().view(-1).tolist())"
    assert python("-c", script).stdout.strip() == "[1.0, 0.0, 0.0, 1.0, 0.0, 0.0]"
