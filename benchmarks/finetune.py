"""What a good engineer does with a few hundred pictures: fine-tune an ImageNet ResNet-18.

    python benchmarks/finetune.py TRAIN HELD_OUT --seconds 120 --size 128 [--rate 1e-3] [--seed 0]

Each is a folder of class folders. It trains on all of TRAIN, in plain PyTorch: channels-last, fused AdamW with a faster
head, warm-up and cosine, label smoothing, mirroring and shifts. Start-up and loading count as time spent, and scoring
HELD_OUT does not. It prints one line of JSON.
"""

import time

STARTED = time.monotonic()

import argparse  # noqa: E402
import json  # noqa: E402
import math  # noqa: E402
from pathlib import Path  # noqa: E402

import numpy as np  # noqa: E402
import torch  # noqa: E402
from huggingface_hub import hf_hub_download  # noqa: E402
from PIL import Image  # noqa: E402
from safetensors.torch import load_file  # noqa: E402
from torch import nn  # noqa: E402
from torch.nn import functional as F  # noqa: E402

MEAN, STD = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1), torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        projection = [nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)]
        self.downsample = nn.Sequential(*projection * (stride > 1))

    def forward(self, x):
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_())) + self.downsample(x)).relu_()


class ResNet18(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        for number, width in enumerate((64, 128, 256, 512), 1):
            self.add_module(f"layer{number}", nn.Sequential(Block(max(64, width // 2), width), Block(width, width)))
        self.fc = nn.Linear(512, 1000)

    def forward(self, x):
        x = F.max_pool2d(self.bn1(self.conv1(x)).relu_(), 3, 2, 1)
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))


def read(folder, classes, size):
    files = [(path, label) for label, name in enumerate(classes) for path in sorted(Path(folder, name).rglob("*.png"))]
    pictures = [Image.open(path).convert("RGB").resize((size, size), Image.Resampling.BICUBIC) for path, _ in files]
    return torch.from_numpy(np.stack(pictures)).permute(0, 3, 1, 2), torch.tensor([label for _, label in files])


def normalised(pixels):
    return ((pixels / 255 - MEAN) / STD).contiguous(memory_format=torch.channels_last)


def augmented(pixels):
    size, reach = pixels.shape[-1], pixels.shape[-1] // 8
    padded = F.pad(pixels, (reach,) * 4, "reflect")
    crops = (x[:, i : i + size, j : j + size] for x, (i, j) in zip(padded, torch.randint(2 * reach, (len(pixels), 2))))
    return torch.stack([crop.flip(2) if torch.rand(()) < 0.5 else crop for crop in crops])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("train", type=Path)
    parser.add_argument("held_out", type=Path)
    for name, default in {"seconds": 120.0, "size": 128, "rate": 1e-3, "batch": 32, "seed": 0}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    classes = sorted(path.name for path in args.train.iterdir())
    pixels, labels = read(args.train, classes, args.size)
    model = ResNet18()
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    body, model.fc = list(model.parameters())[:-2], nn.Linear(512, len(classes))
    model.to(memory_format=torch.channels_last)
    groups = [{"params": body, "peak": args.rate}, {"params": model.fc.parameters(), "peak": 10 * args.rate}]
    optimizer, order, steps, begun = torch.optim.AdamW(groups, fused=True), [], 0, time.monotonic()
    while (done := (time.monotonic() - begun) / (args.seconds - (begun - STARTED))) < 1:
        order += torch.randperm(len(labels)).tolist() * (len(order) < args.batch)
        batch, order, steps = order[: args.batch], order[args.batch :], steps + 1
        for group in optimizer.param_groups:
            group["lr"] = group["peak"] * min(done / 0.1, (1 + math.cos(math.pi * done)) / 2)
        optimizer.zero_grad()
        F.cross_entropy(model(normalised(augmented(pixels[batch]))), labels[batch], label_smoothing=0.1).backward()
        optimizer.step()
    epochs, (pixels, labels), macs = steps * args.batch / len(labels), read(args.held_out, classes, args.size), []
    with torch.no_grad():
        right = torch.cat([model.eval()(normalised(part)).argmax(1) for part in pixels.split(50)]) == labels
        for layer in model.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                layer.register_forward_hook(lambda layer, _, y: macs.append(y.numel() * layer.weight[0].numel()))
        model(normalised(pixels[:1]))
    found = {"accuracy": right.float().mean().item(), "macs": sum(macs), "epochs": round(epochs, 1)}
    print(json.dumps(found | {"size": args.size, "rate": args.rate}))


if __name__ == "__main__":
    main()
