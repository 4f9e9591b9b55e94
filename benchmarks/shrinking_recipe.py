"""The plain fine-tune that shrinking.py uses for the original network and for both plain ways of shrinking it."""

import math
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn
from torch.nn import functional as F

BATCH = 32
HAS_BFLOAT16 = any(flag in Path("/proc/cpuinfo").read_text() for flag in ("avx512_bf16", "amx_bf16"))


def class_names(task: Path) -> list[str]:
    return sorted(path.name for path in (task / "train").iterdir())


def read_split(task: Path, split: str, side: int) -> tuple[Tensor, Tensor]:
    """Return a split's pictures, as bytes and resized to squares, and their labels."""

    def read_picture(path: Path) -> np.ndarray:
        with Image.open(path) as opened:
            opened.draft("RGB", (side, side))
            upright = ImageOps.exif_transpose(opened).convert("RGB")
            return np.asarray(upright.resize((side, side), Image.Resampling.BICUBIC))

    classes = class_names(task)
    paths = sorted((task / split).glob("*/*"))
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        pixels = np.stack(list(pool.map(read_picture, paths)))
    labels = [classes.index(path.parent.name) for path in paths]
    return torch.from_numpy(pixels).permute(0, 3, 1, 2), torch.tensor(labels)


def normalise(pixels: Tensor, model: nn.Module) -> Tensor:
    """Scale pixels as they were scaled when this timm model was pretrained."""
    mean = torch.tensor(model.pretrained_cfg["mean"]).view(3, 1, 1)
    std = torch.tensor(model.pretrained_cfg["std"]).view(3, 1, 1)
    return ((pixels / 255 - mean) / std).contiguous(memory_format=torch.channels_last)


def augment(pixels: Tensor, mirror: bool) -> Tensor:
    """Crop each picture to between 60% and all of its side. With `mirror`, also flip half of them."""
    count = len(pixels)
    scale = 0.6 + 0.4 * torch.rand(count, 1).sqrt().expand(count, 2)
    shift = (1 - scale) * (2 * torch.rand(count, 2) - 1)
    warp = torch.cat([scale.diag_embed(), shift[:, :, None]], 2)
    if mirror:
        warp[:, 0, 0] *= torch.randint(2, (count,)) * 2 - 1
    grid = F.affine_grid(warp, pixels.shape, align_corners=False)
    return F.grid_sample(pixels.float(), grid, "bilinear", "border", align_corners=False)


def fine_tune(model: nn.Module, task: Path, side: int, rate: float, mirror: bool, deadline: float) -> float:
    """Train on all of train/ until `time.monotonic()` reaches the deadline, and return the number of epochs."""
    pixels, labels = read_split(task, "train", side)
    model.train().to(memory_format=torch.channels_last)
    *body, weight, bias = model.parameters()
    groups = [{"params": body, "peak": rate}, {"params": [weight, bias], "peak": 10 * rate}]
    optimizer = torch.optim.AdamW(groups, fused=True)
    order: list[int] = []
    steps = 0
    begun = time.monotonic()
    while time.monotonic() < deadline:
        progress = (time.monotonic() - begun) / (deadline - begun)
        for group in optimizer.param_groups:
            group["lr"] = group["peak"] * min(progress / 0.1, (1 + math.cos(math.pi * progress)) / 2)
        if len(order) < BATCH:
            order += torch.randperm(len(labels)).tolist()
        batch = order[:BATCH]
        del order[:BATCH]
        x = normalise(augment(pixels[batch], mirror), model)
        with torch.autocast("cpu", torch.bfloat16, enabled=HAS_BFLOAT16):
            loss = F.cross_entropy(model(x), labels[batch], label_smoothing=0.1)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        steps += 1
    return steps * BATCH / len(labels)


@torch.no_grad()
def accuracy_on_test(model: nn.Module, task: Path, side: int) -> float:
    pixels, labels = read_split(task, "test", side)
    model.eval()
    guesses = torch.cat([model(normalise(part, model)).argmax(1) for part in pixels.split(50)])
    return (guesses == labels).float().mean().item()
