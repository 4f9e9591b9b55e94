"""A CapsNet training step against the fastest plain PyTorch, and the textbook form.

    python benchmarks/capsnet_step.py [--batch 100] [--rounds 3] [--device cpu]

All have the paper's layers, routing and loss, and Adam. The textbook form tiles the weight matrix over the batch, and
the other ways of PyTorch use an einsum. Each runs in a process of its own. Memory is the peak above the idle process.
"""

import argparse
import json
import statistics
import time
from contextlib import nullcontext

from measuring import measure, print_row


def plain_capsnet(tiles):
    import torch
    from torch import nn

    def squash(s):
        squares = s.square().sum(-1, keepdim=True)
        return s * squares / (1 + squares) / (squares + 1e-8).sqrt()

    class PlainCapsNet(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.primary = nn.Conv2d(1, 256, 9), nn.Conv2d(256, 256, 9, 2)
            self.weight = nn.Parameter(0.05 * torch.randn(1, 1152, 10, 16, 8))
            hidden = [nn.Linear(160, 512), nn.ReLU(), nn.Linear(512, 1024), nn.ReLU()]
            self.decoder = nn.Sequential(*hidden, nn.Linear(1024, 784), nn.Sigmoid())

        def forward(self, x):
            u = squash(self.primary(self.stem(x).relu()).reshape(len(x), 8, 1152).transpose(1, 2))
            if tiles:
                tiled = self.weight.repeat(len(x), 1, 1, 1, 1)
                predictions = (tiled @ u[:, :, None, :, None].repeat(1, 1, 10, 1, 1)).squeeze(-1)
            else:
                predictions = torch.einsum("icod,bid->bico", self.weight[0], u)
            logits = x.new_zeros(len(x), 1152, 10, 1)
            for remaining in (2, 1, 0):
                v = squash((logits.softmax(2) * predictions).sum(1, keepdim=True))
                if remaining:
                    logits = logits + (predictions * v).sum(-1, keepdim=True)
            return v[:, 0].norm(dim=-1), v[:, 0]

        def loss(self, x, outputs, y):
            (lengths, v), present = outputs, nn.functional.one_hot(y, 10).float()
            margin = present * (0.9 - lengths).relu() ** 2 + 0.5 * (1 - present) * (lengths - 0.1).relu() ** 2
            error = (self.decoder((v * present[..., None]).flatten(1)) - x.flatten(1)).square()
            return (margin.sum() + 0.0005 * error.sum()) / len(x)

    return PlainCapsNet()


def run(entrant: str, batch: int, device: str) -> dict:
    import plain_pytorch
    import psutil
    import torch

    from netcarve.engine import create_supervised_trainer, devices
    from netcarve.job.resources import choose_runtime
    from netcarve.models import CapsNet
    from netcarve.training.precision import family_of, fastest_arithmetic

    torch.optim.Adam([torch.zeros(1)])  # its imports belong to the idle process
    idle = psutil.Process().memory_info().rss
    way = plain_pytorch.ways(device).get(entrant)
    model = (CapsNet() if entrant == "netcarve" else plain_capsnet(tiles=entrant == "textbook")).to(device)
    if way:
        way.prepare(model)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    x, y = torch.rand(batch, 1, 28, 28, device=device), torch.randint(10, (batch,), device=device)
    amp_mode = None
    if entrant == "netcarve":
        runtime = choose_runtime(device, False)
        amp_mode = fastest_arithmetic(runtime, family_of(model)).applied_to(runtime).amp_mode
    trainer, times = create_supervised_trainer(model, optimizer, amp_mode=amp_mode), []
    for _ in range(4):
        start = time.perf_counter()
        if entrant != "netcarve":
            optimizer.zero_grad()
            with way.precision(device) if way else nullcontext():
                loss = model.loss(x, model(x), y)
            loss.backward()
            optimizer.step()
        else:
            trainer.run([(x, y)])
        devices.wait_for(x.device)
        times.append(time.perf_counter() - start)
    return {
        "seconds": statistics.median(times[1:]),
        "idle": idle,
        "card": x.is_cuda and torch.cuda.max_memory_allocated(),
    }


def facts(batch: int, device: str) -> dict:
    import plain_pytorch
    import torch

    flops = 3 * batch * plain_pytorch.forward_flops(lambda: plain_capsnet(tiles=False)(torch.zeros(1, 1, 28, 28)))
    return {"ways": list(plain_pytorch.ways(device)), "seconds_at_peak": flops / plain_pytorch.peak(device)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--batch", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--entrant", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.entrant == "facts":
        return print(json.dumps(facts(args.batch, args.device)))
    if args.entrant:
        from netcarve.engine import host

        with nullcontext() if args.entrant == "textbook" else host.keeping_memory(True):
            return print(json.dumps(run(args.entrant, args.batch, args.device)))
    machine = json.loads(measure(__file__, "--entrant", "facts", "--batch", args.batch, "--device", args.device).output)
    rows: dict[str, list] = {entrant: [] for entrant in ("textbook", *machine["ways"], "netcarve")}
    for _ in range(args.rounds):
        for entrant, found in rows.items():
            done = measure(__file__, "--entrant", entrant, "--batch", args.batch, "--device", args.device)
            row = json.loads(done.output)
            found.append((row["seconds"], row["card"] or done.peak - row["idle"]))
    medians = {entrant: [*map(statistics.median, zip(*found))] for entrant, found in rows.items()}
    best = min(seconds for entrant, (seconds, _) in medians.items() if entrant != "netcarve")
    for entrant, (seconds, memory) in medians.items():
        speeds = f"{best / seconds:.1f}x the fastest PyTorch", f"{medians['textbook'][0] / seconds:.1f}x the textbook"
        share = f"{machine['seconds_at_peak'] / seconds:.0%} of peak"
        print_row(entrant, f"{seconds:.2f} s", f"{memory / 1e6:,.0f} MB", *speeds, share)
    return None


if __name__ == "__main__":
    main()
