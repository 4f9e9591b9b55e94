"""Data and helpers that the tests share."""

import itertools
import json
import math
import os
import pickle
import signal
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import torch
from fork_server import start_python
from PIL import Image
from safetensors.torch import save_file
from torch import nn

from netcarve.job import runner, shipping
from netcarve.job.supervisor import RunSupervisor
from netcarve.latency import measure
from netcarve.methods.carve import shortlist
from netcarve.methods.oneshot import single_path
from netcarve.training import clock
from netcarve.training.evaluation import recalibrate
from netcarve.training.final import AccuracyReporter
from netcarve.training.profiler import Profiler

ROOT = Path(__file__).parent.parent
_PAUSE = RunSupervisor.pause


def oracles(name):
    """Figures that were measured on the papers' own code."""
    return json.loads((ROOT / "tests" / "oracles" / f"{name}.json").read_text())


def write_cifar_python(root, count=24, protocol=2, hundred=False):
    """Noise whose red brightness gives the class away."""
    (folder := Path(root, "cifar-100-python" if hundred else "cifar-10-batches-py")).mkdir(parents=True)
    random, classes = np.random.default_rng(0), 100 if hundred else 10
    for name in ("train", "test") if hundred else ("data_batch_1", "test_batch"):
        data, labels = random.integers(0, 50, (count, 3072), np.uint8), random.integers(classes, size=count)
        data[:, :1024] += (labels[:, None] * 200 // classes).astype(np.uint8)
        table = {b"data": data, b"fine_labels" if hundred else b"labels": labels.tolist()}
        (folder / name).write_bytes(pickle.dumps(table, protocol))
    return folder


def context_for(images, labels, batch, steps, device="cpu"):
    from netcarve.data.batches import Feed
    from netcarve.data.dataset import Split
    from netcarve.engine import MemoryPlan
    from netcarve.engine.runtime import Runtime
    from netcarve.tasks import Classification
    from netcarve.training.clock import Budget, Stopwatch
    from netcarve.training.context import Context
    from netcarve.training.recipe import Recipe

    channels, plan = images.shape[3], MemoryPlan(batch, False, 0, 10**9)
    split = Split(images, np.arange(len(images)), labels)
    feed = Feed(split, torch.device(device), [0.2] * channels, [0.3] * channels, True)
    runtime, budget = Runtime(str(device), "fp32", 1, "plain", True), Budget(Stopwatch(), steps)
    task = Classification([str(label) for label in range(max(labels) + 1)])
    return Context(feed, feed, task, runtime, Recipe(batch, steps), plan, 0, budget, stage_memory=[plan] * 3)


def shapes(count, size=(12, 12), channels=1, classes=3, seed=0):
    """Noise with a bar across, a bar down or a block, anywhere: easy to learn, and unharmed by mirroring."""
    random = np.random.default_rng(seed)
    images, labels = random.integers(0, 60, (count, *size, channels), np.uint8), np.arange(count) % classes
    for image, label in zip(images, labels):
        y, x = (random.integers(max(1, side - 3)) for side in size)
        image[[np.s_[y, :], np.s_[:, x], np.s_[y : y + 4, x : x + 4]][label]] = 255
    return images, labels


def photos(count=48, side=40):
    """Smooth colours, with a class in the mean hue."""
    random, labels = np.random.default_rng(0), np.arange(count) % 3
    small = random.integers(0, 150, (count, 4, 4, 3)) + 100 * np.eye(3)[labels][:, None, None]
    return np.stack([Image.fromarray(x.astype(np.uint8)).resize((side, side)) for x in small]), labels


def write_npz(path, images, labels, **more):
    np.savez(path, x=images, y=labels, **more)
    return path


def write_folders(root, images, labels, names=("across", "block", "down")):
    for index, (image, label) in enumerate(zip(images, labels)):
        (folder := Path(root, names[label])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[..., 0] if image.shape[2] == 1 else image).save(folder / f"{index:04}.png")
    return Path(root)


def write_resnet(path, last_gain=1.0):
    """Write the weights of a narrow ResNet with timm's names. A `last_gain` of 0 blinds its fourth stage."""
    generator = torch.Generator().manual_seed(0)
    tensors = {}

    def add(conv, norm, shape, gain=1.0):
        tensors[f"{conv}.weight"] = torch.randn(shape, generator=generator) / math.sqrt(math.prod(shape[1:]))
        for name, value in {"weight": gain, "bias": 0.1, "running_mean": 0.0, "running_var": 1.0}.items():
            tensors[f"{norm}.{name}"] = torch.full(shape[:1], value)

    add("conv1", "bn1", (64, 3, 7, 7))
    for stage, (inputs, outputs) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], 1):
        block = f"layer{stage}.0"
        gain = last_gain if stage == 4 else 1.0
        add(f"{block}.conv1", f"{block}.bn1", (4, inputs, 3, 3))
        add(f"{block}.conv2", f"{block}.bn2", (outputs, 4, 3, 3), gain)
        if inputs != outputs:
            add(f"{block}.downsample.0", f"{block}.downsample.1", (outputs, inputs, 1, 1), gain)
    save_file(tensors, path)
    return path


def torchrun(count, script):
    """Return Python's arguments for torchrun. On Linux it forks, so that its processes need not import PyTorch."""
    place = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    forking = ["--start-method", "fork", "--run-path"] if sys.platform == "linux" else []
    return ["-m", "torch.distributed.run", *place, *forking, "--nproc-per-node", count, script]


def python(*arguments, timeout=None, **options):
    """Run `python *arguments` to its end, in a process that starts with PyTorch imported."""
    process = start_python(*arguments, **options)
    try:
        stdout, stderr = process.communicate(timeout=timeout)
    finally:
        process.kill()
    return subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr)


def fresh_python(*arguments, env=None, **options):
    """Run `python *arguments` to its end, in a new interpreter."""
    environment = os.environ | (env or {})
    return subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, env=environment, **options
    )


def abridge_curves(patch):
    """Give a learning curve one point in place of nine. This changes no weights."""
    initialise = AccuracyReporter.__init__

    def with_two_intervals(self, trainer, intervals=10, path=None):
        initialise(self, trainer, min(intervals, 2), path)

    patch.setattr(AccuracyReporter, "__init__", with_two_intervals)


def abridge_search(patch):
    """Draw fewer candidates for carve's shortlist, and recalibrate a candidate on fewer pictures."""
    patch.setattr(shortlist, "_DRAWS", 150)
    patch.setattr(shortlist, "_CLIMB_STEPS", 80)
    patch.setattr(recalibrate, "__defaults__", (48,))
    patch.setattr(single_path, "CALIBRATION_PICTURES", 48)


def abridge_timing(patch):
    """Time an exported file for one short round."""
    ship = shipping.ship
    patch.setattr(measure, "_ROUND_SECONDS", 0.002)
    patch.setattr(shipping, "ship", lambda *given, **named: ship(*given[:5], 0, *given[6:], **named))


def abridge_resuming(patch):
    """Let a resumed run keep its memory plans, in place of measuring its networks again."""
    patch.setattr(runner, "plan_memory", lambda components, settings, train: settings.plans)


def abridge(patch):
    for shorten in (abridge_curves, abridge_resuming, abridge_search, abridge_timing):
        shorten(patch)


def press_ctrl_c(patch, period):
    """Press Ctrl-C at every `period`th point where a run may pause. Return the list of the phases that were hit."""
    phases = []
    pauses = itertools.count(1)

    def pause(self):
        if next(pauses) % period == 0:
            phases.append(self.pipeline.phase)
            signal.raise_signal(signal.SIGINT)
        _PAUSE(self)

    patch.setattr(RunSupervisor, "pause", pause)
    return phases


def simulate_time(patch, tick):
    """Make a run under --time the same on any machine. Each look at its clock takes `tick` seconds."""
    looks = itertools.count()
    patch.setattr(clock, "time", types.SimpleNamespace(monotonic=lambda: next(looks) * tick))
    for name, result in {"training_speed": 2000.0, "seconds_per_picture": 1e-4}.items():
        patch.setattr(Profiler, name, _with_result(getattr(Profiler, name), result))


def _with_result(measure, result):
    def replacement(*arguments, **options):
        assert 0 < measure(*arguments, **options) < math.inf
        return result

    return replacement


def weights(run_folder):
    return Path(run_folder, "model", "model.safetensors").read_bytes()


def set_field(path, keys, value):
    """Change one value of a JSON file. `keys` lead to it."""
    content = json.loads(Path(path).read_text())
    parent = content
    for key in keys[:-1]:
        parent = parent[key]
    parent[keys[-1]] = value
    Path(path).write_text(json.dumps(content))


def same_state(first, second, **tolerance):
    tolerance = tolerance or {"rtol": 0, "atol": 0}
    torch.testing.assert_close(first.state_dict(), second.state_dict(), check_device=False, **tolerance)


def small_net(norm=True, dropout=0.0):
    def block(inputs):
        middle = [nn.BatchNorm2d(4)] * norm + [nn.ReLU()] + [nn.Dropout(dropout)] * (dropout > 0)
        return nn.Sequential(nn.Conv2d(inputs, 4, 3, padding=1, bias=not norm), *middle)

    return nn.Sequential(block(1), block(4), block(4), nn.Flatten(), nn.Linear(4 * 6 * 6, 3))


def batches(count=4, size=8, seed=1):
    generator = torch.Generator().manual_seed(seed)
    return [
        (torch.randn(size, 1, 6, 6, generator=generator), torch.randint(3, (size,), generator=generator))
        for _ in range(count)
    ]


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=0.01)


def train_by_hand(model, optimizer, data, loss_fn=nn.functional.cross_entropy):
    for x, y in data:
        optimizer.zero_grad()
        loss_fn(model(x), y).backward()
        optimizer.step()
    return model


def count_by_hooks(network, input_shape):
    """Parameters and MACs, counted without netcarve."""
    macs = []
    layers = [m for m in network.modules() if isinstance(m, nn.Conv2d | nn.Linear)]
    hooks = [m.register_forward_hook(lambda m, _, y: macs.append(y.numel() * m.weight[0].numel())) for m in layers]
    network.eval()(torch.zeros(1, *input_shape))
    for hook in hooks:
        hook.remove()
    return sum(p.numel() for p in network.parameters()), sum(macs)


def write_dinov2(path, width=64, layers=1, patch=14):
    """Write a tiny DINOv2 with random weights, under the names that transformers gives its tensors."""
    generator = torch.Generator().manual_seed(0)
    sizes = {
        "embeddings.cls_token": (1, 1, width),
        "embeddings.mask_token": (1, width),
        "embeddings.position_embeddings": (1, 1 + 4 * 4, width),
    }
    weighted = {"embeddings.patch_embeddings.projection": (width, 3, patch, patch), "layernorm": (width,)}
    for layer in (f"encoder.layer.{number}" for number in range(layers)):
        sizes |= {f"{layer}.layer_scale{number}.lambda1": (width,) for number in (1, 2)}
        weighted |= {f"{layer}.norm{number}": (width,) for number in (1, 2)}
        attention = ("attention.query", "attention.key", "attention.value", "output.dense")
        weighted |= {f"{layer}.attention.{part}": (width, width) for part in attention}
        weighted |= {f"{layer}.mlp.fc1": (4 * width, width), f"{layer}.mlp.fc2": (width, 4 * width)}
    tensors = {name: 0.1 * torch.randn(size, generator=generator) for name, size in sizes.items()}
    for name, size in weighted.items():
        tensors[f"{name}.weight"] = torch.randn(size, generator=generator) / math.sqrt(math.prod(size[1:]))
        tensors[f"{name}.bias"] = 0.1 * torch.randn(size[0], generator=generator)
    save_file(tensors, path)
    return path


def temperature_of(run):
    return json.loads((run.path / "model" / "model.json").read_text())["decision"]["temperature"]
