import json
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import context_for, count_by_hooks, oracles, shapes, weights, write_npz
from torch import nn

import netcarve
from netcarve import InputError
from netcarve.limits import Limits
from netcarve.methods import SinglePath
from netcarve.models import shufflenet
from netcarve.models.catalogue import read_architecture
from netcarve.models.space import Shapes
from netcarve.models.spos import BLOCKS, LABELS, Block, ShuffleNetSpace, Slot
from netcarve.space import cost, extract

ORACLES, IMAGENET = oracles("spos")["spos"], Shapes((3, 224, 224), 1000)


def test_the_supernet_and_the_networks_of_the_paper():
    supernet, space = shufflenet(), ShuffleNetSpace(IMAGENET, Limits(330_000_000))
    assert sum(p.numel() for p in supernet.parameters()) == ORACLES["supernet_params_affine_false"] == 8_388_176
    for facts in ORACLES["architectures"]:
        path = dict(zip(LABELS, (BLOCKS[index] for index in facts["choices"])))
        assert space.cost(space.resolve(path)) == (facts["params_affine_true"], facts["macs"])
        assert cost(supernet, IMAGENET.input_shape, path) == (facts["params_affine_false"], facts["macs"])
    published = space.network(space.adopt(read_architecture("SPOS")))
    assert count_by_hooks(published, IMAGENET.input_shape) == (3_558_464, 322_918_720)


def test_each_block_of_each_layer_has_its_macs():
    space, table = ShuffleNetSpace(IMAGENET, Limits()), ORACLES["block_macs_by_layer_and_choice"]
    base = space.resolve(dict.fromkeys(LABELS, "k3"))
    assert space.cost(base).macs == ORACLES["fixed_macs"] + sum(row[0] for row in table)
    for label, row in zip(LABELS, table):
        assert [space.cost(base | {label: block}).macs - space.cost(base).macs + row[0] for block in BLOCKS] == row


def test_the_even_channels_pass_and_the_odd_ones_are_worked_on():
    block, split = Block(Slot(8, 8, 1, False), "k3", False), ORACLES["split_of_channels_0_to_7"]
    block.main = nn.Identity()
    assert block(torch.arange(8).view(1, 8, 1, 1)).flatten().tolist() == split["passthrough"] + split["main_branch"]


@settings(max_examples=10)
@given(
    st.integers(1, 70),
    st.integers(1, 70),
    st.integers(5, 60),
    st.lists(st.sampled_from(BLOCKS), min_size=20, max_size=20),
)
def test_it_scales_to_any_size_and_limit(height, width, millions, blocks):
    space = ShuffleNetSpace(Shapes((1, height, width), 4), Limits(millions * 10**6))
    architecture = space.resolve(dict(zip(LABELS, blocks)))
    assert count_by_hooks(space.network(architecture), (1, height, width)) == space.cost(architecture)
    assert space.cost(space.baseline()).macs <= millions * 10**6
    assert architecture["width"] == 2 or space.cost(architecture).macs > 0.4 * millions * 10**6


def test_every_generation_of_nnis_files_gives_the_published_network():
    indices = ORACLES["architectures"][0]["choices"]
    forms = [
        lambda i: [i == k for k in range(4)],
        lambda i: i,
        str,
        lambda i: {"_value": str(i), "_idx": i},
        lambda i: [i],
    ]
    files = [{f"LayerChoice{n}": form(i) for n, i in enumerate(indices, 21)} for form in forms]
    files += [
        {f"layer_{n}": BLOCKS[i] for n, i in enumerate(indices, 1)},
        {f"LayerChoice{n}": i for n, i in enumerate(indices, 1)},
    ]
    for content in files:
        Path("arch.json").write_text(json.dumps(content, sort_keys=True))
        assert ShuffleNetSpace.info.validate(read_architecture("arch.json")) == read_architecture("SPOS")
    assert ShuffleNetSpace.info.validate(read_architecture(" ".join(map(str, indices)))) == read_architecture("SPOS")
    with pytest.raises(InputError, match=r"'layer_3' is 4. Allowed: \['k3'"):
        ShuffleNetSpace.info.validate(read_architecture("SPOS") | {"layer_3": 4})


@pytest.mark.parametrize("recipe", ["netcarve", "paper"])
def test_paths_are_uniform_and_blocks_off_the_path_do_not_change(recipe):
    seen = []

    class Watching(SinglePath):
        def after_step(self, path, loss):
            now = {name: x.clone() for name, x in self.model.state_dict().items() if name.startswith("layer_")}
            changed = {
                tuple(name.split(".")[:3:2])
                for name, x in now.items()
                if seen and not torch.equal(x, seen[-1][1][name])
            }
            assert not seen or changed == {(label, str(BLOCKS.index(block))) for label, block in path.items()}
            seen.append((path, now))

    space = ShuffleNetSpace(Shapes((1, 8, 8), 3), Limits(), {"width": 0.0625})
    Watching(space, context_for(*shapes(8, (8, 8)), 4, 8), {**SinglePath.defaults, "recipe": recipe})._train_supernet()
    drawn = [block for path, _ in seen for block in path.values()]
    assert len(drawn) == 160 and all(25 <= drawn.count(block) <= 55 for block in BLOCKS)


def test_the_paths_of_a_young_supernet_agree_unless_the_papers_recipe_is_asked_for():
    space, x, likeness = ShuffleNetSpace(Shapes((1, 8, 8), 3), Limits(), {"width": 0.25}), torch.randn(8, 1, 8, 8), {}
    for recipe in ("netcarve", "paper"):
        method = SinglePath(space, context_for(*shapes(8, (8, 8)), 4, 8), {**SinglePath.defaults, "recipe": recipe})
        outputs = [extract(method.model, dict.fromkeys(LABELS, block))[:-1](x).flatten() for block in ("k3", "k7")]
        likeness[recipe] = torch.corrcoef(torch.stack(outputs))[0, 1]
    assert likeness["netcarve"] > 0.7 > 0.3 > likeness["paper"]


@pytest.mark.usefixtures("method_alone")
def test_a_search_ends_in_an_affine_network_within_the_limit_and_resumes(tmp_path, quick, broken_up):
    data = write_npz(tmp_path / "few.npz", *shapes(60))  # twenty layers make every step slow, however small
    arguments = quick | {"method": "spos", "max_macs": "2M", "epochs": 3, "options": {"share": 0.3, "evaluations": 6}}
    run = netcarve.search(data, **arguments)
    assert count_by_hooks(run.model, (1, 12, 12)) == (run.params, run.macs) and 1e6 < run.macs <= 2e6
    assert all(m.affine for m in run.model.modules() if isinstance(m, nn.BatchNorm2d))
    assert [entry["architecture"] for entry in run.front if entry["picked"]] == [run.result["architecture"]]
    more = write_npz(tmp_path / "more.npz", *shapes(120))
    assert netcarve.train(more, run.path, **quick | {"max_macs": None, "epochs": 12}).accuracy["test"] > 0.7
    again, phases = broken_up(6, netcarve.search, data, out="again", resume="auto", **arguments)
    assert weights(again.path) == weights(run.path) and "search" in phases and again.front == run.front
