"""The cell space, its networks and genotypes."""

from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import count_by_hooks, oracles
from torch import nn

from netcarve import InputError
from netcarve.limits import Limits
from netcarve.methods.darts.relaxation import Logits
from netcarve.models import Genotype, darts_network, darts_supernet, genotype
from netcarve.models.darts.networks import DropPath, PartialNode
from netcarve.models.darts.operations import STANDARD, operation
from netcarve.models.darts.space import DartsSpace
from netcarve.models.space import Shapes
from netcarve.space import activate, extract, sample
from netcarve.space.paths import choices, narrow

ORACLES = oracles("darts")
TINY = "Genotype(normal=[('sep_conv_3x3', 0), ('skip_connect', 1)], normal_concat=[2], reduce=[('max_pool_3x3', 0), "
TINY += "('max_pool_3x3', 1)], reduce_concat=range(2, 3))"


def size(module):
    return sum(p.numel() for p in module.parameters())


def test_each_operation_has_its_parameters():
    assert list(STANDARD) == ORACLES["op_order"]
    for name, counts in ORACLES["darts_op_params_C16"].items():
        for case, count in counts.items():
            assert size(operation(name, 16, int(case[6]), searching=case.endswith("false"))) == count


@pytest.mark.parametrize(
    "facts", [ORACLES["pdarts_search"]["stage1"], ORACLES["darts_search"]], ids=["pdarts", "darts"]
)
def test_the_search_networks(facts):
    (logits := Logits(model := darts_supernet(layers=facts["layers"]))).mix()
    assert count_by_hooks(model, (3, 32, 32)) == (facts["params_weights"], facts["macs"])
    assert (size(logits), size(logits) + size(model)) == (facts["params_alpha"], facts["params_total"])
    assert [*map(size, model.cells)] == facts["params_per_cell"]
    assert (size(model.stem), size(model.head)) == (1392, 2570) and facts["params_total"] in (1_276_058, 1_930_842)


@pytest.mark.parametrize("stage", ["stage2_example", "stage3_example"])
def test_the_later_stages(stage):
    facts = ORACLES["pdarts_search"][stage]
    model = darts_supernet(layers=facts["layers"])
    narrow(model, dict.fromkeys(choices(model), facts["ops_on_every_edge"]))
    assert (size(model), size(Logits(model))) == (facts["params_weights"], facts["params_alpha"])


def test_partial_channels():
    facts, model = ORACLES["pcdarts_search"], darts_supernet(partial=4)
    assert (size(model), size(Logits(model, True))) == (
        facts["params_weights"],
        facts["params_alpha"] + facts["params_beta"],
    )
    x = torch.randn(2, 8, 3, 3)
    shuffled = PartialNode(lambda parts: -parts[0], lambda parts: parts[0], 4)([x])
    assert torch.equal(shuffled, nn.functional.channel_shuffle(torch.cat([-x[:, :2], x[:, 2:]], 1), 4))


@pytest.mark.parametrize(
    ("table", "name"),
    [(table, name) for table in ("cifar10_eval_C36_L20", "imagenet_eval_C48_L14") for name in ORACLES[table]],
)
def test_the_published_networks(table, name):
    facts, task = ORACLES[table][name], Shapes((3, 32, 32), 10) if "cifar" in table else Shapes((3, 224, 224), 1000)
    space = DartsSpace(task, Limits())
    network = space.network(architecture := space.adopt(genotype(name)._asdict()), auxiliary=True)
    assert count_by_hooks(network, task.input_shape) == (facts["params_with_aux"], facts["macs_without_aux"])
    assert space.cost(architecture) == (facts["params_without_aux"], facts["macs_without_aux"])
    assert network.auxiliary[1].stride == (3 if "cifar" in table else 2) and network.auxiliary[1].kernel_size == 5


@st.composite
def genotypes(draw):
    names, parts = st.sampled_from([*STANDARD[1:], "conv_7x1_1x7", "conv_1x1", "sep_conv_7x7", "avg_pool_5x5"]), []
    for _ in range(2):
        nodes = range(2, 2 + draw(st.integers(1, 3)))
        parts.append(tuple((draw(names), draw(st.integers(0, node - 1))) for node in nodes for _ in range(2)))
        parts.append(tuple(sorted(draw(st.sets(st.sampled_from(nodes), min_size=1)))))
    return Genotype(*parts)


@settings(max_examples=25)
@given(
    genotypes(),
    st.sampled_from([1, 5, 9, 32, 67, 130]),
    st.sampled_from([2, 7, 101]),
    st.integers(2, 7),
    st.integers(3, 5),
)
def test_any_genotype_runs_at_any_size_and_costs_what_is_said(cells, height, width, channels, layers):
    space = DartsSpace(Shapes((2, height, width), 3), Limits(), {"channels": channels, "layers": layers})
    architecture = space.adopt(cells._asdict())
    assert count_by_hooks(space.network(architecture), (2, height, width)) == space.cost(architecture)
    scores, early = space.network(architecture, auxiliary=True)(torch.randn(2, 2, height, width))
    assert scores.shape == early.shape == (2, 3)
    assert Genotype.parse(f"03/05 10:11:12 AM genotype = {cells}\nmore (text") == cells


@pytest.mark.parametrize("partial", [1, 2])
def test_a_path_of_the_supernet_extracts(partial):
    model = darts_supernet((1, 7, 9), 3, channels=4, layers=3, nodes=2, operations=STANDARD[1:], partial=partial).eval()
    activate(model, path := sample(model, 1))
    x = torch.randn(2, 1, 7, 9)
    torch.testing.assert_close(extract(model, path)(x), model(x))
    assert size(extract(model, path)) < size(model) / 2


def test_drop_path_drops_whole_pictures_and_spares_identities():
    network = darts_network(Genotype.parse(TINY), channels=2, layers=4)
    assert [sum(isinstance(m, DropPath) for m in cell.modules()) for cell in network.cells] == [1, 2, 2, 1]
    network.set_drop_path(0.25)
    y = next(m for m in network.modules() if isinstance(m, DropPath))(torch.ones(4000, 2, 1, 1)).flatten(1)
    assert torch.equal(y[:, 0], y[:, 1]) and y.unique().tolist() == pytest.approx([0, 4 / 3]) and 0.96 < y.mean() < 1.04
    x = torch.randn(2, 3, 8, 8)
    assert torch.equal(network.eval()(x), network(x))


def test_genotypes_are_found_in_the_files_that_people_have():
    tiny, other = Genotype.parse(TINY), genotype("pdarts")
    many = other._replace(normal=(("skip_connect", 0), ("skip_connect", 1)) * 4)
    Path("genotypes.py").write_text(
        f"Genotype = namedtuple('Genotype', 'a')\nA = {other}\nMINE = {TINY[:9]}  # ) \n{TINY[9:]}"
    )
    Path("log.txt").write_text(f"{many}\nRestricting skipconnect...\nNumber of skip-connect: 2\n{other}\n0\n{tiny}\n")
    Path("darts.log").write_text(f"genotype = {other}\r\ngenotype = {tiny}\r\n", "utf-16")
    assert (genotype("genotypes.py:MINE"), genotype("log.txt"), genotype("darts.log")) == (tiny, other, tiny)
    with pytest.raises(InputError, match="A, MINE"):
        genotype("genotypes.py")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[2]", "open('touched', 'w')", "only names, numbers"),
        ("[2]", "[3]", "must list some of"),
        ("range(2, 3)", "range(10**9)", "only names, numbers"),
        ("range(2, 3)", "range(99999999999999)", "must list some of"),
        ("'skip_connect', 1", "'skip_connect', 2", "reads state 2"),
        ("skip_connect", "none", "only a search"),
        ("skip_connect", "skip", "no operation 'skip'"),
        (", ('skip_connect', 1)", "", "two for each"),
        ("normal_concat=[2], ", "", "lacks normal_concat"),
        ("3))", "3)", "cannot be read"),
    ],
)
def test_a_faulty_genotype_is_refused_and_never_run(old, new, message):
    with pytest.raises(InputError, match=message):
        Genotype.parse(TINY.replace(old, new))
    assert not Path("touched").exists()


@settings(max_examples=200)
@given(st.integers(0, len(TINY)), st.integers(0, 12), st.text("()[],'=019- Genotype\\\0", max_size=6))
def test_damaged_text_is_a_genotype_or_one_clear_error(place, length, text):
    try:
        cells = Genotype.parse(TINY[:place] + text + TINY[place + length :])
    except InputError:
        return
    assert Genotype.parse(str(cells)) == cells
