import math

from netcarve.methods import Score, Scoreboard
from netcarve.space import Architecture

CANDIDATES = [Architecture(size=size) for size in range(6)]


def in_threes(scores):
    return CANDIDATES[len(scores) : len(scores) + 3]


def test_the_ranking_adds_the_prior_puts_nan_last_and_leaves_out_incomplete_scores():
    board = Scoreboard(prior=lambda candidate: 0.1 * candidate["size"])
    for candidate, score in zip(CANDIDATES, [math.nan, 0.5, 0.45, Score(0.9, complete=False), 0.0]):
        board.add(candidate, score)
    assert [candidate["size"] for candidate in board.ranking()] == [2, 1, 4, 0]
    assert board.values()[CANDIDATES[3]] < board.values()[CANDIDATES[4]]


def test_it_stops_at_most_within_a_generation_or_when_nothing_is_proposed():
    for most, count in ((4, 4), (None, 6)):
        board, rounds = Scoreboard(), []
        board.run(in_threes, lambda candidate: candidate["size"], most, after_round=rounds.append)
        assert rounds == [[candidate] for candidate in CANDIDATES[:count]] and not board.pending


def test_a_board_saved_within_a_generation_finishes_that_generation():
    board, resumed = Scoreboard(), Scoreboard()
    board.run(in_threes, lambda _: Score(1.0, 0.5, 0.7, details=[1]), stop=lambda: len(board) == 1)
    resumed.load_state_dict(board.state_dict())
    assert resumed.scores == board.scores
    resumed.run(lambda scores: [], lambda _: 0.0)
    assert list(resumed.scores) == CANDIDATES[:3]
