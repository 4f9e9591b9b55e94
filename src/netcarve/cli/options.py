"""The arguments and flags that commands share."""

from typing import Annotated

from typer import Argument, Option

Data = Annotated[
    str,
    Argument(
        metavar="DATA", help="Class folders, a CSV of labels, an archive, arrays, or a name such as demo or cifar10."
    ),
]
RunPath = Annotated[str, Argument(metavar="RUN", help="A run folder.")]
Out = Annotated[str | None, Option(metavar="DIR", help="The run folder. By default a new one in runs/.")]
Time = Annotated[str | None, Option(metavar="10m", help="Wall time for the whole command.")]
Epochs = Annotated[int | None, Option(metavar="N", help="Epochs in place of --time; repeats bit for bit.")]
MaxMacs = Annotated[str | None, Option(metavar="15M", help="Hard limit on multiply-accumulates per picture.")]
MaxParams = Annotated[str | None, Option(metavar="200k", help="Hard limit on parameters.")]
MaxLatency = Annotated[str | None, Option(metavar="2ms", help="Hard limit on the measured time for one picture.")]
LatencyRuntime = Annotated[
    str | None, Option(metavar="NAME", help="What latency is measured in: onnxruntime (the default) or torch.")
]
LatencyThreads = Annotated[
    int | None, Option(metavar="N", help="The CPU threads that it is measured with. By default 1.")
]
LatencyTable = Annotated[str | None, Option(metavar="FILE", help="Another device's latencies, from netcarve profile.")]
TensorBoard = Annotated[bool, Option("--tensorboard", help="Also log to the run folder's tensorboard/.")]
Moved = Annotated[str | None, Option(metavar="PATH", help="The data's new place, if it has moved.")]
ImageSize = Annotated[str | None, Option(metavar="N|HxW", help="Resize the pictures to this.")]
Resize = Annotated[str, Option(metavar="HOW", help="stretch or pad the whole frame, or crop its middle.")]
Group = Annotated[
    str | None, Option(metavar="COLUMN|REGEX", help="Keeps the shots of one object on one side of every split.")
]
Metric = Annotated[str, Option(metavar="NAME", help="accuracy, or balanced. auto is balanced if the classes are not.")]
Pretrained = Annotated[
    str, Option(metavar="NAME", help="resnet18, resnet50, a timm repository, a path, or none. auto: for few photos.")
]
Augment = Annotated[str, Option(metavar="KINDS", help="auto, none, or some of mirror,shift,erase.")]
Seed = Annotated[int, Option(metavar="N", help="Decides the splits, the weights and the search.")]
Device = Annotated[str, Option(metavar="NAME", help="auto, cpu, cuda, cuda:1 or mps.")]
Devices = Annotated[int | None, Option(metavar="N", help="Train on N cards, or N processes of the CPU.")]
Memory = Annotated[str | None, Option(metavar="4GB", help="The most memory to use. By default, what is free.")]
Resume = Annotated[str | None, Option(metavar="auto", help="Carry on the run in --out if there is one.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace a run that is in --out.")]
Audit = Annotated[bool, Option("--audit", help="List a few steps' operations, device copies and waits.")]
Method = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="carve (the default), transfer, spos, fairnas, sandwich, enas, darts, pcdarts, pdarts, betadarts, "
        "dartspt, drnas, gdas, proxyless, naswot, synflow, params, macs or FILE.py:CLASS.",
    ),
]
Space = Annotated[
    str | None,
    Option(metavar="NAME", help="elastic, shufflenet, darts, capsnet, resnet, nb201, macro or FILE.py:FACTORY."),
]
Searcher = Annotated[
    str | None, Option(metavar="NAME", help="guided, evolution, aging, nsga2, generations, random or FILE.py:CLASS.")
]
Set = Annotated[list[str] | None, Option("--set", metavar="NAME=VALUE", help="An option of the method or the space.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
