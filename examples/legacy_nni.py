"""A script in the style of NNI 1.x: train a supernet, evolve, and fix the winner. Only the imports are netcarve's.

python examples/legacy_nni.py
"""

import json
from importlib.resources import files

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from netcarve.compat.nni import mutables
from netcarve.compat.nni.callbacks import LRSchedulerCallback, ModelCheckpoint
from netcarve.compat.nni.fixed import apply_fixed_architecture
from netcarve.compat.nni.spos import SPOSEvolution, SPOSSupernetTrainer


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(self.layer(1, 8, "a"), self.layer(8, 16, "b"), self.layer(16, 16, "c"))
        self.classifier = nn.Linear(16 * 4 * 4, 10)

    @staticmethod
    def layer(inputs, outputs, key):
        convs = [nn.Conv2d(inputs, outputs, kernel, 2, kernel // 2, bias=False) for kernel in (1, 3, 5)]
        return mutables.LayerChoice([nn.Sequential(c, nn.BatchNorm2d(outputs), nn.ReLU()) for c in convs], key=key)

    def forward(self, x):
        x = self.features(x)
        return self.classifier(x.view(x.size(0), -1))


def accuracy(output, target):
    return {"acc1": (output.argmax(1) == target).float().mean().item()}


torch.manual_seed(0)
demo = np.load(files("netcarve.data") / "demo.npz")
pictures = torch.tensor(demo["x_train"]).view(-1, 1, 28, 28) / 255
labels = torch.tensor(demo["y_train"]).long()
train, valid = torch.utils.data.random_split(TensorDataset(pictures, labels), [0.85, 0.15])
train_loader = DataLoader(train, 64, shuffle=True)
valid_loader = DataLoader(valid, 150)

model = Net()
optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=4e-5)
callbacks = [
    LRSchedulerCallback(torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 3)),
    ModelCheckpoint("checkpoints"),
]
trainer = SPOSSupernetTrainer(
    model,
    nn.CrossEntropyLoss(),
    accuracy,
    optimizer,
    3,
    train_loader,
    valid_loader,
    log_frequency=50,
    callbacks=callbacks,
)
trainer.train()

evolution = SPOSEvolution(max_epochs=2, num_select=3, num_population=6, num_crossover=3, num_mutation=3)
best = evolution.search(model, train_loader, valid_loader, train_iters=4)
with open("best.json", "w") as file:
    json.dump(best, file)

winner = Net()
winner.load_state_dict(torch.load("checkpoints/epoch_2.pth.tar"))
apply_fixed_architecture(winner, "best.json")
print(f"Best validation accuracy {max(evolution.scores.values()):.3f}, of", winner.features)
