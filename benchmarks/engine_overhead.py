"""What each training loop costs per step on a tiny model, beyond a bare PyTorch loop.

pip install pytorch-ignite lightning
python benchmarks/engine_overhead.py
"""

import logging
import statistics
import time
import warnings

import ignite.engine
import lightning
import torch
from torch import nn
from torch.nn import functional as F

import netcarve.engine

STEPS, ROUNDS = 1000, 15


def bare(model, optimizer, data):
    for x, y in data:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()


def with_engine(library):
    return lambda model, optimizer, data: library.create_supervised_trainer(model, optimizer, F.cross_entropy).run(data)


def with_lightning(model, optimizer, data):
    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return F.cross_entropy(self.model(batch[0]), batch[1])

        def configure_optimizers(self):
            return optimizer

    module = Module()
    module.model = model
    extras = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    lightning.Trainer(accelerator="cpu", max_epochs=1, **extras).fit(module, iter(data))


def main() -> None:
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    data = [(torch.randn(8, 8), torch.randint(2, (8,))) for _ in range(STEPS)]
    loops = {"bare": bare, "netcarve": with_engine(netcarve.engine), "Ignite": with_engine(ignite.engine)}
    loops["Lightning"] = with_lightning
    for name, middle in (("two linear layers", nn.ReLU), ("with a batch norm", lambda: nn.BatchNorm1d(8))):
        times: dict[str, list[float]] = {loop: [] for loop in loops}
        for _ in range(ROUNDS):
            for loop, run in loops.items():
                model = nn.Sequential(nn.Linear(8, 8), middle(), nn.Linear(8, 2))
                start = time.perf_counter()
                run(model, torch.optim.SGD(model.parameters(), 0.01), data)
                times[loop].append(1e6 * (time.perf_counter() - start) / STEPS)
        print(name)
        for loop, each in times.items():
            extra = statistics.median(mine - base for mine, base in zip(each, times["bare"]))
            print(f"  {loop:10} {statistics.median(each):6.0f} us a step, {extra:5.0f} us beyond the bare loop")


if __name__ == "__main__":
    main()
