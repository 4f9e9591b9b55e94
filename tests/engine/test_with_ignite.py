"""Ignite's own handlers and metrics, on netcarve's engine."""

import io

import pytest
import torch
from support import batches, same_state, sgd, small_net
from torch.nn import functional as F

from netcarve.engine import Events, create_supervised_evaluator, create_supervised_trainer

ignite = pytest.importorskip("ignite")


def make_trainer():
    model = small_net()
    return model, create_supervised_trainer(model, sgd(model), F.cross_entropy)


def test_early_stopping_ends_the_run():
    model, trainer = make_trainer()
    evaluator = create_supervised_evaluator(model)
    scores = iter([1, 2, 2, 1, 5])
    evaluator.add_event_handler(Events.COMPLETED, ignite.handlers.EarlyStopping(2, lambda _: next(scores), trainer))
    trainer.add_event_handler(ignite.engine.Events.EPOCH_COMPLETED, lambda: evaluator.run(batches(1)))
    assert trainer.run(batches(2), max_epochs=9).epoch == 4


def test_a_checkpoint_of_ignites_resumes_exactly(tmp_path):
    def parts():
        torch.manual_seed(0)
        model, trainer = make_trainer()
        return {"model": model, "trainer": trainer, "optimizer": trainer.process_function.optimizer}

    whole, resumed = parts(), parts()
    step = ignite.handlers.global_step_from_engine(whole["trainer"])
    saver = ignite.handlers.ModelCheckpoint(tmp_path / "saved", "run", global_step_transform=step)
    whole["trainer"].add_event_handler(Events.ITERATION_COMPLETED(once=6), saver, whole)
    whole["trainer"].run(batches(4), max_epochs=3)
    ignite.handlers.Checkpoint.load_objects(resumed, tmp_path / "saved" / "run_checkpoint_6.pt")
    assert resumed["trainer"].run(batches(4)).iteration == 12
    same_state(resumed["model"], whole["model"])


def test_a_progress_bar_shows_a_running_average():
    _, trainer = make_trainer()
    losses, screen = [], io.StringIO()
    trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: losses.append(trainer.state.output.item()))
    ignite.metrics.RunningAverage(alpha=0.5, output_transform=lambda loss: loss).attach(trainer, "loss")
    ignite.handlers.ProgressBar(file=screen, mininterval=0).attach(trainer, ["loss"])
    expected = trainer.run(batches(3)).metrics["loss"]
    assert expected == pytest.approx(losses[0] / 4 + losses[1] / 4 + losses[2] / 2)
    assert "3/3" in screen.getvalue() and f"loss={expected:.3g}" in screen.getvalue()


@pytest.mark.parametrize("through_factory", [False, True])
def test_precision_and_a_metric_made_from_it(through_factory):
    scores, labels = torch.eye(3)[[0, 0, 1, 2, 2, 2]], torch.tensor([0, 1, 1, 2, 2, 0])
    metrics = {"precision": ignite.metrics.Precision(), "mean": ignite.metrics.Precision().mean()}
    evaluator = create_supervised_evaluator(torch.nn.Identity(), metrics if through_factory else None)
    for name, metric in () if through_factory else metrics.items():
        metric.attach(evaluator, name)
    found = evaluator.run(list(zip(scores.split(4), labels.split(4)))).metrics
    assert found["precision"].tolist() == pytest.approx([1 / 2, 1, 2 / 3]) and found["mean"] == pytest.approx(13 / 18)


def test_ignites_filtered_and_joined_events_stand_for_ours():
    _, trainer = make_trainer()
    seen, theirs = [], ignite.engine.Events
    with trainer.add_event_handler(theirs.ITERATION_STARTED(every=2) | theirs.COMPLETED, seen.append, 1):
        trainer.run(batches(5))
    trainer.run(batches(5))
    assert len(seen) == 3
