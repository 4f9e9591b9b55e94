"""The automatic choices of a run, which is stopped as soon as it has been planned."""

import numpy as np
import pytest
from support import shapes, write_resnet

import netcarve
from netcarve.data.augmentation import Augmentation
from netcarve.job.components import create_context
from netcarve.job.execution import Execution


class Planned(Exception):
    """Carries the settings and the context out of a run."""


def stop(execution, data, feeds, audit):
    raise Planned(execution.settings, create_context(execution.settings, feeds, clock=None))


@pytest.fixture
def plan(monkeypatch):
    """plan(data, ...) returns the settings and the context that `netcarve.train` would train with."""

    def run(data, **options):
        with pytest.raises(Planned) as stopped:
            netcarve.train(data, "default", device="cpu", progress=False, **options)
        return stopped.value.args

    monkeypatch.setattr(Execution, "run", stop)
    return run


def test_pretrained_weights_get_imagenets_normalisation_and_wide_shifts(plan):
    weights = write_resnet("resnet.safetensors")
    settings, _ = plan(shapes(30, (32, 32), 3), pretrained=weights, epochs=100, augment="shift")
    assert settings.data.mean == [0.485, 0.456, 0.406] and settings.data.std == [0.229, 0.224, 0.225]
    assert settings.recipe.augmentation == Augmentation(shift=4)


def test_the_named_augmentations_are_used_and_no_others(plan):
    settings, _ = plan(shapes(60, (20, 20)), epochs=45, max_macs="100k", augment="mixup,vflip,scale,rotate,colour")
    assert str(settings.recipe.augmentation) == "vflip, scale 60% to 100%, rotate 15 degrees, colour 30%, mixup 0.2"


@pytest.mark.parametrize(("epochs", "erase"), [(5, 0.0), (45, 0.5)])
def test_a_longer_run_is_augmented_more(epochs, erase, plan):
    _, context = plan(shapes(60, (20, 20)), epochs=epochs, max_macs="100k")
    augmentation = context.recipe.augmentation
    assert (augmentation.shift, augmentation.erase) == (1, erase)


def test_imbalanced_classes_count_equally_in_training_and_in_scoring(plan):
    images, _ = shapes(100)
    _, context = plan((images, np.arange(100) % 5 == 0), epochs=1, max_macs="100k")
    for feed in (context.train, context.validation):
        common, rare = np.bincount(feed.split.labels)
        assert common == rare


def test_a_time_budget_keeps_seconds_back_for_the_export(plan):
    settings, _ = plan(shapes(30), time="1h", max_macs="100k")
    assert 1 < settings.reserve < 60


def test_the_default_limit_of_a_large_set_grows_with_the_time(plan):
    large, small = (shapes(count, (16, 16)) for count in (14_000, 600))
    usual = plan(large, epochs=1, near_duplicates=False, pretrained=None)[0].limits.macs
    assert 4 * usual < plan(large, time="10h", near_duplicates=False, pretrained=None)[0].limits.macs <= 5 * usual
    assert plan(small, time="10h", pretrained=None)[0].limits.macs == usual
