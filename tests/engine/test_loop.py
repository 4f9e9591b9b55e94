import copy
import weakref
from unittest.mock import MagicMock

import pytest

from netcarve import InputError
from netcarve.engine import Engine, EventEnum, Events, State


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
    again = [step[0], "DATALOADER_STOP_ITERATION", *step[1:]]
    epochs = [name for steps in (step, again) for name in ("EPOCH_STARTED", *steps, "EPOCH_COMPLETED")]
    assert seen == ["STARTED", *epochs, "COMPLETED"]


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


def transcript(engine):
    seen = []
    for event in set(Events) - {Events.EXCEPTION_RAISED}:
        engine.add_event_handler(event, lambda name: seen.append((name, engine.state.iteration)), event.name)
    return seen


@pytest.mark.parametrize("limit", [{"max_epochs": 3}, {"max_iters": 7}])
@pytest.mark.parametrize(
    "event", [Events.STARTED, Events.EPOCH_STARTED, Events.ITERATION_COMPLETED, Events.EPOCH_COMPLETED]
)
def test_an_interrupted_run_has_the_events_and_batches_of_an_unbroken_one(event, limit):
    whole, broken = echo(), echo()
    expected, seen = transcript(whole), transcript(broken)
    batches = record(broken, Events.ITERATION_COMPLETED, "output")
    whole.run("abc", **limit)
    broken.add_event_handler(event, broken.interrupt)
    runs = 0
    while broken.last_event_name != Events.COMPLETED:
        broken.run("abc", **limit)
        runs += 1
    assert [entry for entry in seen if entry[0] != "INTERRUPT"] == expected
    assert runs == 1 + sum(name == event.name for name, _ in expected) == 1 + len(seen) - len(expected)
    assert "".join(batches) == "abcabcabc"[: limit.get("max_iters")]


@pytest.mark.parametrize("skips", [False, True])
def test_terminating_may_skip_the_closing_event(skips):
    seen = transcript(engine := echo())
    batches = record(engine, Events.ITERATION_COMPLETED, "output")
    counters = []
    engine.add_event_handler(Events.ITERATION_COMPLETED(once=2), lambda: engine.terminate_epoch(skips))
    engine.add_event_handler(Events.ITERATION_COMPLETED(once=4), lambda: engine.terminate(skip_completed=skips))
    engine.add_event_handler(Events.TERMINATE_SINGLE_EPOCH, lambda engine, iter_counter: counters.append(iter_counter))
    engine.run("abc", max_epochs=3)
    assert (("EPOCH_COMPLETED", 2) in seen, ("COMPLETED", 4) in seen) == (not skips, not skips)
    assert ("TERMINATE", 4) in seen and "".join(batches) == "abab" and counters == [2]


def test_events_of_ones_own_are_filtered_by_their_own_count():
    class Own(EventEnum):
        HALF = "half"

    def step(engine, batch):
        for _ in range(2):
            engine.state.halves += 1
            engine.fire_event(Own.HALF)

    engine = Engine(step)
    engine.register_events(*Own, "named", event_to_attr={Own.HALF: "halves"})
    seen = record(engine, Own.HALF(every=3) | Events.COMPLETED | "named", "halves")
    engine.run("abcd")
    assert seen == [3, 6, 8] and engine.has_registered_events("named") and not engine.has_registered_events("other")
    with pytest.raises(InputError, match="not an event"):
        engine.fire_event("other")


@pytest.mark.parametrize("event", [Events.ITERATION_STARTED, Events.ITERATION_COMPLETED])
def test_new_data_starts_at_its_first_batch(event):
    seen = record(engine := echo(), Events.ITERATION_COMPLETED, "output")
    engine.add_event_handler(event(once=2), lambda: engine.set_data("xy"))
    engine.run("abc", max_epochs=2)
    assert "".join(seen) == "abxyxy"


def test_a_users_keys_are_saved_and_required():
    first, second = echo(), echo()
    for engine in (first, second):
        engine.state_dict_user_keys.append("alpha")
    first.state = State(alpha=0.5)
    second.load_state_dict(first.state_dict())
    assert second.state.alpha == 0.5
    with pytest.raises(InputError, match="alpha"):
        second.load_state_dict(echo().state_dict())


@pytest.mark.parametrize(("done", "epochs"), [({"epoch": 1}, [2, 2, 2, 3, 3, 3]), ({"iteration": 5}, [2, 3, 3, 3])])
def test_a_state_in_ignites_form_is_carried_on(done, epochs):
    seen = record(engine := echo(), Events.ITERATION_COMPLETED, "epoch")
    engine.load_state_dict({**done, "max_epochs": 3, "epoch_length": 3})
    assert engine.run("abc").iteration == 9 and seen == epochs
    with pytest.raises(InputError, match="epoch_length"):
        engine.load_state_dict({**done, "max_epochs": 3})


def test_the_states_limit_lengthens_or_restarts_a_run(caplog):
    seen = record(engine := echo(), Events.EPOCH_STARTED, "epoch")
    engine.run("a", max_epochs=2).max_epochs = 3
    engine.run()
    assert seen == [1, 2, 3] and not caplog.text
    engine.run(max_epochs=4)
    assert seen[3:] == [1, 2, 3, 4] and "starts again" in caplog.text
    with engine.add_event_handler(Events.EPOCH_COMPLETED, engine.terminate):
        engine.run(max_epochs=2).max_epochs = None
    engine.run(max_epochs=2)
    assert seen[7:] == [1, 1, 2]


def test_a_mock_is_a_step_and_an_unused_engine_is_freed_at_once():
    engine = Engine(MagicMock(return_value=1))
    handle = engine.add_event_handler(Events.STARTED, lambda engine: None)
    assert engine.run([1, 2]).output == 1 and copy.deepcopy(engine.state_dict())["step"] is None
    engine.process_function.reset_mock()  # it remembers its arguments
    reference = weakref.ref(engine)
    del engine
    assert reference() is None
    handle.remove()
