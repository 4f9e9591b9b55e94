"""A soup is the mean of trainings that share a start."""

from dataclasses import replace
from types import SimpleNamespace

import torch
from support import context_for, shapes, small_net

from netcarve.data.pool import Pool
from netcarve.engine import Events
from netcarve.training.soup import SoupTraining


def flat(model):
    return torch.nn.utils.parameters_to_vector(parameter.contiguous() for parameter in model.parameters()).detach()


def soup_of(network, rounds, steps, clock=None):
    context = context_for(*shapes(24, (6, 6)), 8, rounds * steps).with_recipe(rounds=rounds)
    context = replace(context, pool=Pool(context.train, 16, 8, False), joins_validation=True)
    return SoupTraining(network, replace(context, clock=clock or context.clock), network, reports=1)


def test_every_round_begins_at_the_start_and_the_result_is_the_mean_of_their_ends():
    network = small_net()
    start = flat(network)
    training = soup_of(network, rounds=3, steps=4)
    before, after = [], []
    training.trainer.engine.add_event_handler(Events.ITERATION_STARTED, lambda: before.append(flat(network)))
    training.trainer.engine.add_event_handler(Events.ITERATION_COMPLETED, lambda: after.append(flat(network)))
    training.run()
    assert [torch.equal(weights, start) for weights in before] == [True, False, False, False] * 3
    torch.testing.assert_close(flat(network), torch.stack(after[3::4]).mean(0))


def test_the_validation_pictures_are_scored_before_they_train_in_the_later_rounds():
    training = soup_of(small_net(), rounds=4, steps=2)
    seen = []

    @training.trainer.engine.on(Events.ITERATION_STARTED)
    def note():
        seen.append((len(training.trainer.context.train), training.validation_outputs is not None))

    training.run()
    assert seen == [(16, False)] * 4 + [(24, True)] * 4


def test_under_a_timed_budget_a_step_that_overruns_its_round_moves_nothing_and_a_missed_round_is_left_out():
    clock = SimpleNamespace(timed=True, now=0.0)
    clock.fraction = lambda step: clock.now
    times = iter([0.1, 0.7, 0.8, 1.0])  # the second step lasts from the first round into the third
    network = small_net()
    training = soup_of(network, rounds=3, steps=4, clock=clock)
    after = []
    training.trainer.engine.add_event_handler(Events.ITERATION_STARTED, lambda: setattr(clock, "now", next(times)))
    training.trainer.engine.add_event_handler(Events.ITERATION_COMPLETED, lambda: after.append(flat(network)))
    training.run()
    assert torch.allclose(after[1], after[0]) and not torch.allclose(after[2], after[0])
    torch.testing.assert_close(flat(network), (after[1] + after[3]) / 2)
