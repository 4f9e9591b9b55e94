"""netcarve under limits on RAM and flash, against MLPerf Tiny's networks trained by netcarve's recipe for as long.

    python benchmarks/microcontrollers.py cifar CIFAR_DIR --work FOLDER [--seconds 1800]
    python benchmarks/microcontrollers.py tasks TASKS_DIR --work FOLDER [--seconds 120] [--split spare]

Every error is that of an int8 model.tflite, in LiteRT. A run that FOLDER has already is not made again.
"""

import argparse
import json
import statistics
from pathlib import Path

import torch
from measuring import measure, print_row

import netcarve
from netcarve.data.sources import read_source
from netcarve.data.splits import relabel
from netcarve.export.litert.interpreters import Interpreter
from netcarve.job.settings import Settings
from netcarve.job.splitting import read_options
from netcarve.training.prediction import input_batches, predict

NETS = Path(__file__).with_name("tiny_nets.py")
TASKS = ["clothing", "grocery", "signs", "steel", "spoken"]
# Of MLPerf Tiny's pretrainedResnet_quant.tflite. Its arena was measured as netcarve measures its own.
REFERENCE_FLASH, REFERENCE_ARENA = 98_496, 55_984


def given(network: str) -> list:
    return ["train", "--space", f"{NETS}:{network}", "--arch", "default", "--max-flash", "1MB"]


CIFAR = {
    "ResNet-8": given("resnet8"),
    "search, half its flash": ["search", "--max-ram", REFERENCE_ARENA, "--max-flash", REFERENCE_FLASH // 2],
    "search, its flash": ["search", "--max-ram", REFERENCE_ARENA, "--max-flash", REFERENCE_FLASH],
}
SMALL = {
    "MobileNetV1-0.25": [*given("mobilenet_v1"), "--image-size", 96],
    "search": ["search", "--max-ram", "256KB", "--max-flash", "1MB"],
}


def errors(run: netcarve.Run, data: Path) -> dict[str, float]:
    """Return the errors of the int8 file and of the network in floats, on a test split or else on all of `data`."""
    settings = Settings.load(run.path / "settings.json")
    source = read_source(str(data), read_options(settings.request, settings.data))
    split = relabel(source, "test" if "test" in source.parts else next(iter(source.parts)), run.classes, [])
    models = {"int8": Interpreter((run.path / "model" / "model.tflite").read_bytes(), 1), "floats": run.model}
    labels = torch.from_numpy(split.labels)
    return {
        name: float((predict(model, input_batches(split)).argmax(1) != labels).float().mean())
        for name, model in models.items()
    }


def figures(command: list, train: Path, test: Path, out: Path, seconds: float, seed: int) -> dict:
    if not (out / "result.json").exists():
        flags = ["--time", seconds, "--seed", seed, "--metric", "accuracy", "--no-test", "--overwrite"]
        measure("-m", "netcarve", command[0], train, *command[1:], *flags, "--out", out)
    run = netcarve.open_run(out)
    input_shape = json.loads((out / "model" / "model.json").read_text())["input_shape"]
    return run.result | errors(run, test) | {"input": "x".join(map(str, input_shape))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=("cifar", "tasks"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--seconds", type=float)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--tasks", nargs="+", default=TASKS)
    parser.add_argument("--split", default="test")
    args = parser.parse_args()
    if args.part == "cifar":
        entrants, seconds, cases = CIFAR, args.seconds or 1800, {"cifar": (args.folder, args.folder)}
    else:
        entrants, seconds = SMALL, args.seconds or 120
        cases = {task: (args.folder / task / "train", args.folder / task / args.split) for task in args.tasks}
    print_row(
        "task", "entrant", "error", "its range", "in floats", "most arena", "most flash", "MACs", "input", "seconds"
    )
    for task, (train, test) in cases.items():
        for number, (name, command) in enumerate(entrants.items()):
            outs = {seed: args.work / f"{task}-{number}-{seconds:g}-{seed}" for seed in args.seeds}
            runs = [figures(command, train, test, out, seconds, seed) for seed, out in outs.items()]
            of = {key: [run[key] for run in runs] for key in runs[0] if all(key in run for run in runs)}
            print_row(
                task,
                name,
                f"{statistics.mean(of['int8']):.1%}",
                f"{100 * min(of['int8']):.1f} to {100 * max(of['int8']):.1f}",
                f"{statistics.mean(of['floats']):.1%}",
                f"{max(of['ram_bytes']):,}",
                f"{max(of['flash_bytes']):,}",
                f"{statistics.mean(of['macs']) / 1e6:.3g}M",
                ", ".join(dict.fromkeys(of["input"])),
                round(max(of["seconds"])),
            )


if __name__ == "__main__":
    main()
