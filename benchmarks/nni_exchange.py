"""Runs one space in NNI and in netcarve, and passes architecture files both ways. The outputs must agree.

    python benchmarks/nni_exchange.py

It needs NNI beside netcarve: 2.8 for the legacy and the Retiarii interface, or 3.0 with pytorch-lightning.
"""

import json
import os
import tempfile
from collections import OrderedDict
from pathlib import Path
from unittest import mock

import nni
import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

from netcarve import space
from netcarve.compat import nni as ours

X, Y, SEEDS = torch.randn(16, 3, 8, 8), torch.arange(16) % 4, range(10)


def candidates():
    return OrderedDict(small=nn.Conv2d(4, 4, 1), large=nn.Conv2d(4, 4, 3, padding=1), pool=nn.MaxPool2d(3, 1, 1))


def parts(self, layer, node):
    """The weights are the same however it is built."""
    torch.manual_seed(0)
    stems, edges, self.head = (
        [nn.Conv2d(3, 4, k, padding=k // 2) for k in (1, 3, 5)],
        [candidates() for _ in "abc"],
        nn.Linear(4, 4),
    )
    self.stem, self.edges = layer(stems, "stem"), nn.ModuleList(layer(edge, key) for edge, key in zip(edges, "abc"))
    self.node = node()


def forward(self, x):
    x = self.stem(x)
    return self.head(self.node([edge(x) for edge in self.edges]).mean((2, 3)))


def made(base, layer, node):
    def initialise(self):
        base.__init__(self)
        parts(self, layer, node)

    return type("Net", (base,), {"__init__": initialise, "forward": forward})


def legacy(mutables):
    def node():
        return mutables.InputChoice(choose_from=list("abc"), n_chosen=2, key="node")

    return made(nn.Module, lambda layers, key: mutables.LayerChoice(layers, key=key), node)()


def later(interface, base=nn.Module):
    return made(
        base,
        lambda layers, key: interface.LayerChoice(layers, label=key),
        lambda: interface.InputChoice(3, 2, label="node"),
    )


def through_a_file(values):
    Path("arch.json").write_text(json.dumps(dict(values)))
    return "arch.json"


def check_legacy():
    from nni.algorithms.nas.pytorch import darts, random, spos
    from nni.nas.pytorch import fixed, mutables

    for seed in SEEDS:
        for mutator, source in ((random.RandomMutator, mutables), (ours.RandomMutator, ours)):
            mutator = mutator(legacy(source))
            torch.manual_seed(seed)
            file = through_a_file(mutator.export())
            fixed.apply_fixed_architecture(theirs := legacy(mutables), file, verbose=False)
            ours.apply_fixed_architecture(mine := legacy(ours), file)
            assert list(mine.state_dict()) == list(theirs.state_dict())
            torch.testing.assert_close(mine(X), theirs(X))
    print("legacy: files of either fix both models alike, with the same state-dict keys")

    trainers = []
    for source, trainer in ((mutables, darts.DartsTrainer), (ours, ours.DartsTrainer)):
        model, data = legacy(source), TensorDataset(X, Y)
        given = (nn.CrossEntropyLoss(), lambda *_: {}, torch.optim.SGD(model.parameters(), 0.1, 0.9), 20, data, data)
        trainers.append(
            trainer(model, *given, batch_size=8, workers=0, device=torch.device("cpu"), arc_learning_rate=0.01)
        )
        trainers[-1].train(validate=False)
    for part in ("model", "mutator"):
        torch.testing.assert_close(*(getattr(each, part).state_dict() for each in trainers), atol=1e-4, rtol=1e-3)
    assert trainers[0].mutator.export() == trainers[1].mutator.export()
    print("legacy: 20 steps of either DartsTrainer give the same weights, logits and export")

    models = []
    for source, module in ((mutables, spos), (ours, ours)):
        models.append(model := legacy(source))
        paths = iter(
            [{key: [(k + step) % 3 == 0 for k in range(3)] for key in ("stem", *"abc", "node")} for step in range(9)]
        )
        with mock.patch("torch.cuda.is_available", return_value=module is spos):
            given = (
                nn.CrossEntropyLoss(),
                lambda *_: {},
                torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=0.1),
                3,
            )
            trainer = module.SPOSSupernetTrainer(model, *given, [(X, Y)] * 3, [], device=torch.device("cpu"))
        trainer.mutator.sample_search = paths.__next__
        trainer.train(validate=False)
    torch.testing.assert_close(*(model.state_dict() for model in models), atol=1e-5, rtol=1e-3)
    print("legacy: 9 steps of either SPOSSupernetTrainer on the same paths give the same weights")


def check_later(name, draw, fix):
    for seed in SEEDS:
        supernet = later(space)()
        for values in (draw(seed), space.sample(supernet, seed)):
            file = through_a_file(values)
            theirs = fix(json.loads(Path(file).read_text()))
            torch.testing.assert_close(space.extract(supernet, space.Architecture.load(file))(X), theirs(X))
    print(f"{name}: files of either give both networks the same outputs")


def check_retiarii():
    import nni.retiarii.nn.pytorch as interface
    from nni.retiarii import fixed_arch
    from nni.retiarii.oneshot.pytorch import DartsTrainer

    def draw(seed):
        model, data = later(interface)(), TensorDataset(X, Y)
        torch.manual_seed(seed)
        return DartsTrainer(model, None, None, None, 1, data, workers=0, device="cpu").export()

    def fix(values):
        with fixed_arch(values, verbose=False):
            return later(interface)()

    check_later("version 2", draw, fix)


def check_version_3():
    import nni.nas.nn.pytorch as interface
    from nni.nas.space import model_context

    def draw(seed):
        later(interface, interface.ModelSpace)().random(memo=(values := {}), random_state=np.random.RandomState(seed))
        return values

    def fix(values):
        with model_context(values):
            return later(interface, interface.ModelSpace)()

    check_later("version 3", draw, fix)


with tempfile.TemporaryDirectory() as scratch:
    os.chdir(scratch)
    print("NNI", nni.__version__)
    for check in (check_version_3,) if nni.__version__ >= "3" else (check_legacy, check_retiarii):
        check()
