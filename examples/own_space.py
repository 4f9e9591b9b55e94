"""A search space of your own: a module with choices in it, and a factory that fits it to the data.

netcarve search demo --space examples/own_space.py:build --time 1m
netcarve search demo --space examples/own_space.py:build --method pdarts --set add_layers=0,1,2 --time 2m
"""

from torch import nn

from netcarve.space import LayerChoice


def unit(inputs, outputs, kernel, stride=1, groups=1):
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU())


class Block(nn.Module):
    def __init__(self, channels, label):
        super().__init__()
        separable = nn.Sequential(unit(channels, channels, 5, groups=channels), unit(channels, channels, 1))
        candidates = {"dense": unit(channels, channels, 3), "separable": separable, "skip": nn.Identity()}
        self.operation = LayerChoice(candidates, label)

    def forward(self, x):
        return x + self.operation(x)


def build(input_shape, classes, channels=16, layers=2):
    """Return the supernet. --set gives the keyword arguments, and P-DARTS grows the two that have these names."""
    parts = []
    inputs = input_shape[0]
    for stage in (1, 2, 3):
        outputs = channels * stage
        parts.append(unit(inputs, outputs, 3, stride=2))
        # Blocks that share a label share their choice, so a pick holds at any depth.
        parts += [Block(outputs, f"stage{stage}.{'odd' if index % 2 else 'even'}") for index in range(layers)]
        inputs = outputs
    return nn.Sequential(*parts, nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(inputs, classes))
