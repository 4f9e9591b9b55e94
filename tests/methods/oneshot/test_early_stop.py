"""Fast scoring against plain scoring."""

import copy

import pytest
import torch
from support import same_state
from torch import nn

from netcarve.limits import Limits
from netcarve.methods import Scoreboard
from netcarve.methods.oneshot.early_stop import EarlyStopScorer
from netcarve.models import darts_supernet, elastic, shufflenet
from netcarve.models.elastic import scaling
from netcarve.models.space import Shapes
from netcarve.space import Architecture, Conv2d, LayerChoice, ValueChoice, extract, sample
from netcarve.tasks import Classification


def choice(label=None):
    return LayerChoice([nn.Sequential(nn.Conv2d(4, 4, k, padding="same"), nn.BatchNorm2d(4)) for k in (1, 3, 5)], label)


class Awkward(nn.Module):
    """It reads a value itself, changes a block's output in place, and may run a block twice."""

    def __init__(self, twice):
        super().__init__()
        self.gain, self.stem, self.twice = ValueChoice([1, 2], "gain"), Conv2d(1, 4, ValueChoice([1, 3])), twice
        self.blocks, self.head = nn.ModuleList(choice() for _ in range(4)), nn.Linear(4 * 8 * 8, 3)

    def forward(self, x):
        x = self.blocks[0](self.stem(x * self.gain.value))
        for block in [self.blocks[0]] * self.twice + list(self.blocks[1:]):
            x = block(x).relu_() if block is self.blocks[2] else block(x).relu()
        return self.head(x.view(len(x), -1))


TASK = Shapes((1, 8, 8), 3)
SPACES = {
    "shufflenet": lambda: shufflenet((1, 8, 8), 3, width=0.0625),
    "darts": lambda: darts_supernet((1, 8, 8), 3, channels=2, layers=3, nodes=1),
    "elastic": lambda: elastic.build((1, 8, 8), 3, scaling.options_around(scaling.reference(TASK, Limits(1e5)))),
    "awkward": lambda: Awkward(False),
    "twice": lambda: Awkward(True),
}


def plain_score(model, path, calibration, validation):
    network = extract(model, path).double().eval()
    norms = [m for m in network.modules() if isinstance(m, nn.BatchNorm2d)]
    for seen, x in enumerate(calibration, 1):
        for norm in norms:
            norm.training, norm.momentum = True, 1 / seen
        network(x.double())
    x, y = map(torch.cat, zip(*validation))
    scores = network.eval()(x.double())
    return (scores.argmax(1) == y).float().mean().item(), nn.functional.cross_entropy(1.5 * scores, y).item()


@pytest.mark.parametrize(
    ("space", "memory"), [*((name, 1e9) for name in SPACES), ("shufflenet", 3e5), ("shufflenet", 0)]
)
def test_scores_equal_plain_ones_and_the_supernet_is_left_as_it_was(space, memory):
    before = copy.deepcopy(model := SPACES[space]())
    calibration = list(torch.randn(2, 12, 1, 8, 8))
    validation = [(torch.randn(size, 1, 8, 8), torch.randint(3, (size,))) for size in (9, 9, 5)]
    board, first = Scoreboard(), sample(model, 0)
    scorer = EarlyStopScorer(model, Classification("abc"), board, calibration, validation, 4, memory)
    labels = list(first)
    paths = [first | {label: sample(model, k)[label] for label in labels[k * len(labels) // 8 :]} for k in range(8)]
    with scorer.running(), torch.no_grad():
        for path in scorer.in_order(dict.fromkeys(paths)):
            board.score_all([path], scorer.score)
            partial_scores = board.scores[path].details
            if len(partial_scores) > 1:  # it got past its first batch
                wanted = plain_score(before, path, calibration, validation[: len(partial_scores) - 1])
                assert partial_scores[-1] == pytest.approx(wanted, rel=2e-3)
            assert sum(kept.nbytes for lane in scorer.prefixes.lanes.values() for _, kept, _ in lane) <= memory
    same_state(model, before)
    assert all(m.training for m in model.modules()) and (scorer.prefixes.skipped > 0) == (
        memory > 0 and space != "twice"
    )


def test_weak_paths_are_dropped_early_and_the_best_is_not():
    model = LayerChoice([nn.Linear(2, 2, bias=False) for _ in range(12)], "gain")
    for index, layer in enumerate(model.candidates):  # the smaller the turn, the better
        turn = torch.tensor(0.25 * (index * 5 % 12))
        layer.weight.data = torch.stack([turn.cos(), turn.sin(), -turn.sin(), turn.cos()]).view(2, 2)
    board, validation = Scoreboard(), [(x, x.argmax(1)) for x in torch.randn(4, 100, 2)]
    scorer = EarlyStopScorer(model, Classification("ab"), board, [], validation, 3, 1e6)
    with scorer.running():
        board.score_all([Architecture(gain=index) for index in reversed(range(12))], scorer.score)
    lengths = [len(score.details) for score in board.scores.values()]
    assert board.ranking()[0] == {"gain": 0} and lengths[:3] == [5] * 3 and lengths.count(1) >= 4
    assert len(board.ranking()) == lengths.count(5)
