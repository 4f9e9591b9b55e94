"""One step of shrinking.py: the original fine-tune, or a plain way of halving its latency. It prints JSON."""

import argparse
import bisect
import copy
import io
import json
import os
import time
import warnings
from pathlib import Path

import timm
import torch
import torch_pruning
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file
from shrinking import LATENCY_SHARE, NETWORKS
from shrinking_latency import latencies_ms
from shrinking_recipe import HAS_BFLOAT16, accuracy_on_test, class_names, fine_tune
from torch import nn

# At a lower resolution the weights are nearly right already. Pruned weights have as far to go as pretrained ones.
RATES = {"original": 1e-3, "resolution": 5e-4, "pruning": 1e-3}


def pretrained_file(name: str) -> Path:
    if "NETCARVE_WEIGHTS" in os.environ:
        local = Path(os.environ["NETCARVE_WEIGHTS"], "timm", name, "model.safetensors")
        if local.exists():
            return local
    return Path(hf_hub_download(f"timm/{name}", "model.safetensors"))


def load(network: str, weights: Path, classes: int) -> nn.Module:
    # EfficientNet-Lite's authors train it with dropout and stochastic depth.
    options = {"drop_rate": 0.2, "drop_path_rate": 0.2} if network == "lite0" else {}
    model = timm.create_model(NETWORKS[network].timm_name, num_classes=classes, **options)
    model.load_state_dict(load_file(weights))
    return model


def to_onnx(model: nn.Module, side: int) -> bytes:
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model.eval(), (torch.rand(1, 3, side, side),), file, input_names=["x"], dynamo=False)
    return file.getvalue()


def prune(model: nn.Module, side: int, ratio: float, round_to: int) -> nn.Module:
    """Return a copy in which every group of channels has lost the same share, those of least magnitude."""
    model = copy.deepcopy(model).eval()
    pruner = torch_pruning.pruner.MagnitudePruner(
        model,
        torch.rand(1, 3, side, side),
        importance=torch_pruning.importance.MagnitudeImportance(p=2),
        pruning_ratio=ratio,
        round_to=round_to,
        ignored_layers=[model.get_classifier()],
    )
    pruner.step()
    return model


def is_within_limit(candidate: bytes, original: bytes) -> bool:
    candidate_ms, original_ms = latencies_ms(candidate, original, runs=7)
    return candidate_ms <= LATENCY_SHARE * original_ms


def find_resolution(model: nn.Module, side: int) -> dict:
    """Return the largest multiple of 8 at which the model is within the limit."""
    original = to_onnx(model, side)
    for smaller in range(side - 8, 0, -8):
        if is_within_limit(to_onnx(model, smaller), original):
            return {"side": smaller}
    raise SystemExit("No resolution is within the limit.")


def find_pruning(model: nn.Module, side: int) -> dict:
    """Find the least ratio within the limit for widths rounded to 8 and to 16. Return the one that keeps more MACs."""
    original = to_onnx(model, side)
    ratios = [percent / 100 for percent in range(10, 74)]

    def least_ratio(round_to: int) -> dict:
        def fits(ratio: float) -> bool:
            return is_within_limit(to_onnx(prune(model, side, ratio, round_to), side), original)

        index = bisect.bisect_left(ratios, True, key=fits)
        if index == len(ratios):
            return {"macs": 0}
        pruned = prune(model, side, ratios[index], round_to)
        macs, _ = torch_pruning.utils.count_ops_and_params(pruned, torch.rand(1, 3, side, side))
        return {"side": side, "ratio": ratios[index], "round_to": round_to, "macs": int(macs)}

    best = max(least_ratio(8), least_ratio(16), key=lambda cut: cut["macs"])
    if not best["macs"]:
        raise SystemExit("No pruning ratio is within the limit.")
    return best


def find_cut(args: argparse.Namespace, classes: int) -> dict:
    """Return the side or the ratio of a plain way. It depends on the network alone, so it is found once and kept."""
    if not args.cut.exists():
        find = find_resolution if args.step == "resolution" else find_pruning
        model = load(args.network, args.folder / "original.safetensors", classes)
        args.cut.write_text(json.dumps(find(model, NETWORKS[args.network].side)))
    return json.loads(args.cut.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=RATES)
    parser.add_argument("task", type=Path)
    parser.add_argument("network", choices=NETWORKS)
    parser.add_argument("folder", type=Path, help="where the original is kept")
    parser.add_argument("--cut", type=Path, required=True, help="where the side or the ratio is kept")
    parser.add_argument("--seconds", type=float, required=True)
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--no-mirror", action="store_true")
    args = parser.parse_args()
    classes = len(class_names(args.task))
    is_original = args.step == "original"

    # Neither the download nor the search for a side or a ratio counts as time spent.
    if is_original:
        weights = pretrained_file(NETWORKS[args.network].timm_name)
        cut = {"side": NETWORKS[args.network].side}
    else:
        weights = args.folder / "original.safetensors"
        cut = find_cut(args, classes)

    started = time.monotonic()
    cpu_started = time.process_time()
    torch.manual_seed(args.seed)
    model = load(args.network, weights, 1000 if is_original else classes)
    if is_original:
        model.reset_classifier(classes)
    elif args.step == "pruning":
        model = prune(model, cut["side"], cut["ratio"], cut["round_to"])
    epochs = fine_tune(model, args.task, cut["side"], RATES[args.step], not args.no_mirror, started + args.seconds)
    result = {
        "seconds": time.monotonic() - started,
        "cpu_seconds": time.process_time() - cpu_started,
        "epochs": epochs,
        "rate": RATES[args.step],
        "bfloat16": HAS_BFLOAT16,
        "accuracy": accuracy_on_test(model, args.task, cut["side"]),
    }
    tensors = {name: tensor.contiguous() for name, tensor in model.state_dict().items()}
    save_file(tensors, args.folder / f"{args.step}.safetensors")
    (args.folder / f"{args.step}.onnx").write_bytes(to_onnx(model, cut["side"]))
    print(json.dumps(result | cut))


if __name__ == "__main__":
    main()
