"""Weights and pictures that depend only on names and shapes, so that two definitions of a network get the same."""

import math
import zlib

import numpy as np
import torch

_NORMAL = torch.from_numpy(np.random.RandomState(0).standard_normal(100_003).astype(np.float32))


def _noise(name, shape):
    count = math.prod(shape)
    rolled = _NORMAL.roll(zlib.crc32(name.encode()) % len(_NORMAL))
    return rolled.repeat(count // len(rolled) + 1)[:count].view(shape)


def seeded_state(module):
    """Return a state dict for a module, with random batch-norm statistics too."""
    state = {}
    for name, tensor in module.state_dict().items():
        noise = _noise(name, tensor.shape)
        if name.endswith("num_batches_tracked"):
            state[name] = torch.tensor(0)
        elif tensor.ndim > 1:
            state[name] = noise * math.sqrt(1.3 / math.prod(tensor.shape[1:]))
        elif name.endswith(("running_var", "weight")):
            state[name] = (0.1 * noise).exp()
        else:
            state[name] = 0.05 * noise
    return state


def seeded_pictures(height, width):
    return 3 * _noise("pictures", (1, 3, height, width))
