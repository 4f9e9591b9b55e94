"""A new search space in one file: three convolutions, each with a choice of width and kernel.

    netcarve search demo --space examples/new_space.py:PyramidSpace --max-macs 1M --time 1m

To build it in as `--space pyramid`, move this file to src/netcarve/models/ and add one line to `SPACES` in
src/netcarve/models/catalogue.py:

    "pyramid": PyramidSpace,
"""

from torch import nn

from netcarve.models.space import Space, SpaceInfo
from netcarve.space import BatchNorm2d, Conv2d, Linear, ValueChoice

LEVELS = ("level1", "level2", "level3")


def describe(architecture):
    """Return a row of the run's summary for each level."""
    rows = []
    for level in LEVELS:
        kernel, width = architecture[f"{level}.kernel"], architecture[f"{level}.width"]
        rows.append((level, f"{kernel}x{kernel}, {width} channels"))
    return rows


class PyramidSpace(Space):
    info = SpaceInfo(
        "pyramid",
        defaults={"channels": 16},  # for --set channels=32
        scales=False,  # the supernet is the same under any limit
        describe=describe,
        recognises=lambda architecture: "level1.width" in architecture,
    )

    def supernet(self, **options):
        """Build the supernet. `Space` extracts the networks from it, counts their costs and fits them to limits."""
        channels = {**self.info.defaults, **self.options, **options}["channels"]
        layers = []
        inputs = self.shapes.input_shape[0]
        for level in LEVELS:
            width = ValueChoice([channels, 2 * channels], f"{level}.width")
            kernel = ValueChoice([3, 5], f"{level}.kernel")
            layers += [Conv2d(inputs, width, kernel, stride=2, bias=False), BatchNorm2d(width), nn.ReLU()]
            inputs = width
            channels *= 2
        return nn.Sequential(*layers, nn.AdaptiveMaxPool2d(1), nn.Flatten(), Linear(inputs, self.shapes.classes))
