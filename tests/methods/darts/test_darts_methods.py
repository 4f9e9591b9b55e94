"""What the DARTS methods compute, against the oracles and against plain PyTorch."""

import copy
import logging
import math

import pytest
import torch
from support import context_for, oracles, same_state, shapes
from torch import nn
from torch.nn import functional as F

from netcarve.engine import Events
from netcarve.limits import Limits
from netcarve.methods.darts import derivation
from netcarve.methods.darts.bilevel import Bilevel
from netcarve.methods.darts.method import Darts
from netcarve.methods.darts.pdarts import PDarts
from netcarve.methods.darts.relaxation import Logits, decisions
from netcarve.models import darts_supernet
from netcarve.models.darts.networks import genotype_of
from netcarve.models.darts.operations import STANDARD
from netcarve.models.darts.space import DartsSpace
from netcarve.models.space import Shapes
from netcarve.space import LayerChoice
from netcarve.space.paths import narrow

ORACLES = oracles("darts")
EDGES = [f"{node}.{source}" for node in range(2, 6) for source in range(node)]


def by_edge(rows):
    return {f"{cell}.{edge}": row for cell in ("normal", "reduce") for edge, row in zip(EDGES, rows)}


def softmax(alpha):
    return by_edge(torch.tensor(alpha).softmax(1).tolist())


def cells(candidates=None):
    model = darts_supernet(channels=2, layers=3)
    narrow(model, by_edge([[STANDARD[i] for i in row] for row in candidates or ()]))
    return decisions(model)


def gene(pick, cell="normal"):
    return [list(entry) for entry in getattr(genotype_of(pick.values), cell)]


@pytest.mark.parametrize("case", ORACLES["darts_derivation"], ids=lambda case: case["case"])
def test_the_pick_of_darts(case):
    tied = case["case"] == "all ties"
    found = derivation.pick(cells(), softmax([[0.0] * 8] * 14 if tied else case["alpha"]))
    assert gene(found) == gene(found, "reduce") == case["gene"]
    assert bool(found.ties) == (tied or "raised" in case["case"])  # that case has two equal best alphas in row 2


def test_the_pick_of_pcdarts():
    case, alpha = ORACLES["pcdarts_search"]["derivation"], ORACLES["darts_derivation"][0]["alpha"]
    betas = {
        f"normal.{node}": b.softmax(0).tolist()
        for node, b in enumerate(torch.tensor(case["beta"]).split([2, 3, 4, 5]), 2)
    }
    assert gene(derivation.pick(cells(), softmax(alpha) | betas)) == case["gene"]


def test_pruning():
    first, second = (ORACLES["pdarts_pruning"][key] for key in ("after_stage1", "after_stage2"))
    for before, alpha, after in [
        (None, ORACLES["darts_derivation"][0]["alpha"], first["kept_op_indices"]),
        (first["kept_op_indices"], second["alpha"], second["kept_op_indices"]),
        (None, [[0.0] * 8] * 14, [[3, 4, 5, 6, 7]] * 14),
    ]:
        kept, _ = derivation.pruned(cells(before), softmax(alpha), len(after[0]))
        assert kept == by_edge([tuple(STANDARD[i] for i in row) for row in after])


def test_the_cap_on_skips():
    case = ORACLES["pdarts_pruning"]["final_stage"]
    series = list(derivation.capped(cells(case["candidate_op_indices"]), softmax(case["alpha"])))
    assert [{"max_skip": cap, "normal": gene(pick)} for cap, pick in series] == case["genotypes"]
    assert all(gene(pick, "reduce") == case["genotypes"][0]["normal"] for _, pick in series)


def small(method, steps, **options):
    space = DartsSpace(Shapes((1, 8, 8), 3), Limits(), {"channels": 2, "layers": 3, "nodes": 2})
    return method(space, context_for(*shapes(8, (8, 8)), 4, steps), method.all_defaults() | {"share": 1} | options)


def test_the_schedules_of_a_pdarts_stage():
    method, seen = small(PDarts, 75), []
    stage = method.stage

    @stage.trainer.engine.on(Events.ITERATION_COMPLETED)
    def note():
        edge = next(m for m in stage.model.modules() if isinstance(m, LayerChoice))
        seen.append(
            (f"{stage.trainer.optimizer.param_groups[0]['lr']:e}", edge.skip_dropout, stage.tuner.state.iteration)
        )

    stage.fit()
    rates, dropouts, tunings = zip(*seen)
    assert rates[1] == "2.490143e-02" and all(
        rates[r["epoch"]] == r["closed_form_t_eq_epoch"] for r in ORACLES["pdarts_lr"]
    )
    assert [dropouts[e] for e in (0, 9, 10, 24)] == pytest.approx([0.096, 0.06, 0.1, 0.1 * math.exp(-2.8)])
    assert list(tunings) == [0] * 10 + list(range(1, 16))


@pytest.mark.parametrize("order", [1, 2])
def test_each_kind_of_step_moves_only_its_own_parameters(order):
    stage, moved = small(Darts, 3, order=order).stage, []

    def watch(engine):
        before = []
        values = lambda: [torch.cat([p.detach().flatten() for p in part]) for part in (stage.weights, stage.rows)]  # noqa: E731
        engine.add_event_handler(Events.ITERATION_STARTED, lambda: before.append(values()))
        engine.add_event_handler(
            Events.ITERATION_COMPLETED,
            lambda: moved.append([not torch.equal(*pair) for pair in zip(before[-1], values())]),
        )

    watch(stage.tuner)
    # The logits' step comes first in an iteration, so the weights' step is watched from behind it.
    stage.trainer.engine.add_event_handler(Events.STARTED, lambda: watch(stage.trainer.engine))
    stage.fit()
    assert moved[-4:] == [[False, True], [True, False]] * 2


def smooth():
    options = {"tanh": nn.Sequential(nn.Linear(16, 16), nn.Tanh()), "skip": nn.Identity()}
    return nn.Sequential(nn.Flatten(), nn.Linear(16, 16), LayerChoice(options, "op"), nn.Linear(16, 3))


def bilevel(model, steps, **options):
    context = context_for(*shapes(16, (4, 4)), 8, steps)
    feeds = context.train.take(range(8)), context.train.take(range(8, 16))
    return Bilevel(model, Logits(model), context, feeds, {**Darts.defaults, **options}, lambda _: 0.0), feeds


def test_first_order_steps_equal_a_plain_loop():
    plain = copy.deepcopy(model := smooth())
    stage, feeds = bilevel(model, 4, periods=4, clip=0.3, arch_rate=0.01)
    alpha = nn.Parameter(stage.rows[0].detach().clone())
    sgd, adam = (
        torch.optim.SGD(plain.parameters(), 0, 0.9, weight_decay=3e-4),
        torch.optim.Adam([alpha], 0.01, (0.5, 0.999), weight_decay=1e-3),
    )
    for epoch in range(4):
        sgd.param_groups[0]["lr"] = 0.001 + 0.024 * (1 + math.cos(math.pi * epoch / 4)) / 2
        for optimizer, feed in ((adam, feeds[1]), (sgd, feeds[0])):
            optimizer.zero_grad()
            x, y = feed.plain(range(8))
            hidden, weights = plain[:2](x), alpha.softmax(0)
            F.cross_entropy(plain[3](weights[0] * plain[2].candidates[0](hidden) + weights[1] * hidden), y).backward()
            nn.utils.clip_grad_norm_(plain.parameters(), 0.3)
            optimizer.step()
    stage.fit()
    same_state(model, plain, rtol=1e-4, atol=1e-6)
    torch.testing.assert_close(stage.rows[0], alpha.detach())


def test_the_second_order_gradient_is_that_of_the_unrolled_loss():
    stage, feeds = bilevel(model := smooth(), 1, order=2, rate=0.5, weight_decay=0.1)
    for state in stage.trainer.optimizer.state.values():
        state["momentum_buffer"].normal_(std=0.1)
    exact, alpha = copy.deepcopy(model).double(), stage.rows[0].detach().double().requires_grad_()

    def loss(weights, feed):
        exact[2].mix(alpha.softmax(0))
        x, y = feed.plain(range(8))
        return F.cross_entropy(torch.func.functional_call(exact, weights, x.double()), y)

    now = dict(exact.named_parameters())
    slopes = torch.autograd.grad(loss(now, feeds[0]), list(now.values()), create_graph=True)
    momenta = [stage.trainer.optimizer.state[weight]["momentum_buffer"] for weight in model.parameters()]
    ahead = {name: w - 0.5 * (0.9 * m + g + 0.1 * w) for (name, w), m, g in zip(now.items(), momenta, slopes)}
    (wanted,), (direct,) = (
        torch.autograd.grad(loss(w, feeds[1]), alpha, retain_graph=True)
        for w in (ahead, {k: v.detach() for k, v in ahead.items()})
    )
    stage.fit()
    assert (stage.rows[0].grad - wanted).norm() < 0.01 * (direct - wanted).norm()


def test_the_second_order_leaves_batch_norm_statistics_to_the_weight_steps():
    stage = small(Darts, 2, order=2).stage
    stage.fit()
    assert {int(m.num_batches_tracked) for m in stage.model.modules() if isinstance(m, nn.BatchNorm2d)} == {2}


def test_a_tie_and_a_cell_without_weights_are_warned_of(caplog):
    method = small(Darts, 1, arch_rate=0.0)
    for row in method.stage.rows:
        row.zero_()
    with caplog.at_level(logging.WARNING):
        method.search()
    assert "is a tie at 'normal.2.0'" in caplog.text
    assert "normal cell has no learned operation" in caplog.text and "reduce cell has no learned" in caplog.text
