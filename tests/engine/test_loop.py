import pytest

from netcarve import InputError
from netcarve.engine import Engine, Events


def echo():
    return Engine(lambda engine, batch: batch)


def record(engine, event, field="iteration"):
    seen = []
    engine.add_event_handler(event, lambda: seen.append(getattr(engine.state, field)))
    return seen


def test_events_come_in_order():
    engine, seen = echo(), []
    for event in set(Events) - {Events.EXCEPTION_RAISED}:
        engine.add_event_handler(event, seen.append, event.name)
    engine.run(["a"], max_epochs=2)
    step = ["GET_BATCH_STARTED", "GET_BATCH_COMPLETED", "ITERATION_STARTED", "ITERATION_COMPLETED"]
    assert seen == ["STARTED", *["EPOCH_STARTED", *step, "EPOCH_COMPLETED"] * 2, "COMPLETED"]


@pytest.mark.parametrize(
    ("event", "iterations"),
    [
        (Events.ITERATION_COMPLETED(every=4), [4, 8]),
        (Events.ITERATION_COMPLETED(once=5), [5]),
        (Events.ITERATION_COMPLETED(once=[1, 9]), [1, 9]),
        (Events.ITERATION_COMPLETED(after=6, before=9), [7, 8]),
        (Events.ITERATION_STARTED(event_filter=lambda engine, count: count == 2), [2]),
        (Events.EPOCH_COMPLETED(every=2) | Events.COMPLETED | Events.STARTED, [0, 6, 9]),
    ],
)
def test_filters(event, iterations):
    seen = record(engine := echo(), event)
    engine.run("abc", max_epochs=3)
    assert seen == iterations


def test_handlers_take_the_engine_or_not_and_can_be_removed():
    engine, seen = echo(), []

    @engine.on(Events.COMPLETED, "x", key="y")
    def handler(given, argument, key):
        seen.append((given, argument, key))

    with engine.add_event_handler(Events.STARTED, lambda: seen.append("started")):
        engine.run([1])
    engine.remove_event_handler(handler, Events.COMPLETED)
    engine.run([1])
    assert seen == ["started", (engine, "x", "y")] and not engine.has_event_handler(handler)


@pytest.mark.parametrize(
    ("data", "options", "outputs", "epochs"),
    [
        (lambda: "abc", {"max_epochs": 2, "epoch_length": 2}, "abca", 2),
        (lambda: "abc", {"max_iters": 4}, "abca", 2),
        (lambda: iter("abc"), {}, "abc", 1),
        (lambda: iter("abcde"), {"max_epochs": 2, "epoch_length": 2}, "abcd", 2),
    ],
)
def test_lengths(data, options, outputs, epochs):
    seen = record(engine := echo(), Events.ITERATION_COMPLETED, "output")
    assert engine.run(data(), **options).epoch == epochs and "".join(seen) == outputs


def test_a_stopped_run_carries_on_and_a_finished_one_starts_afresh():
    seen = record(engine := echo(), Events.ITERATION_COMPLETED, "output")
    with engine.add_event_handler(Events.ITERATION_COMPLETED(once=4), engine.terminate):
        assert engine.run("abc", max_epochs=2).iteration == 4
    assert engine.run().iteration == 6 and engine.run("xy").iteration == 2
    assert "".join(seen) == "abcabcxy"


def test_a_spent_generator_is_an_error_not_an_empty_epoch():
    with pytest.raises(InputError, match="only once"):
        echo().run(iter("abc"), max_epochs=2)


def test_an_exception_goes_to_its_handler():
    engine, caught = Engine(lambda engine, batch: 1 / batch), []
    with pytest.raises(ZeroDivisionError):
        engine.run([0])
    engine.add_event_handler(Events.EXCEPTION_RAISED, lambda engine, error: caught.append(type(error)))
    engine.run([0])
    assert caught == [ZeroDivisionError]
