"""Opens the runs that a release wrote, and describes the interface of the netcarve that is imported."""

import importlib
import inspect
import json
import shutil
import tarfile
from pathlib import Path

import typer
from PIL import Image
from typer.testing import CliRunner

from netcarve.cli import app

HERE = Path(__file__).parent
RELEASE = HERE / "fee178d"
PLACEHOLDER = b"/neutral"  # stands for the folder in which the runs were made

# The commands that print JSON. They run in a folder that `prepare_json_commands` has filled.
JSON_COMMANDS = [
    "evaluate carve-finished inputs/shapes.npz",
    "predict carve-finished picture.png",
    "inspect inputs/shapes.npz",
    "inspect pictures",
    "inspect carve-finished",
    "inspect carve-search",
    "inspect carve-finished/architecture.json",
    "inspect PDARTS",
    "doctor",
    "verify spos-finished --epochs 1 --networks 3 --device cpu --data inputs/shapes.npz",
    "bench table.csv --searcher random --evaluations 3 --seeds 2",
    "bench table.csv --run macro-finished --samples 5 --data inputs/shapes.npz",
]


def unpack(folder, *families):
    """Write the inputs and the runs of those families into `folder`, as if they had been made there."""
    own_path = json.dumps(folder.as_posix()).strip('"').encode()
    for family in ("inputs", *families):
        with tarfile.open(RELEASE / f"{family}.tar.xz") as archive:
            for member in archive:
                content = archive.extractfile(member).read()
                if member.name.endswith("settings.json"):
                    content = content.replace(PLACEHOLDER, own_path)
                (folder / member.name).parent.mkdir(parents=True, exist_ok=True)
                (folder / member.name).write_bytes(content)
    shutil.copy(HERE / "user_code.py", folder / "inputs")


def read_json(*parts):
    return json.loads(Path(*parts).read_text())


def read_events(run, kind=None):
    events = map(json.loads, Path(run, "events.jsonl").read_text().splitlines())
    return [event for event in events if kind in (None, event["event"])]


def key_paths(value, prefix=""):
    """Return the dotted path of every key in a JSON value. The items of a list share the path `[]`."""
    paths = set()
    if isinstance(value, dict):
        for key, item in value.items():
            paths |= {f"{prefix}.{key}", *key_paths(item, f"{prefix}.{key}")}
    elif isinstance(value, list):
        for item in value:
            paths |= key_paths(item, f"{prefix}[]")
    return paths


def prepare_json_commands(folder):
    unpack(folder, "carve", "spos", "macro")
    Image.new("L", (8, 8)).save(folder / "picture.png")
    for number in range(20):
        path = folder / "pictures" / "ab"[number % 2] / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), 10 * number).save(path)
    pick = read_json(folder, "macro-finished/result.json")["code"]
    codes = dict.fromkeys([pick, *("1" * count + "2" * (8 - count) for count in range(8))])
    rows = [f"{code},{80 + number}" for number, code in enumerate(codes)]
    (folder / "table.csv").write_text("\n".join(["arch,test", *rows]))


def json_keys(command):
    done = CliRunner().invoke(app, [*command.split(), "--json"], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return key_paths(json.loads(done.stdout))


def resolve(name):
    """Return the object of a name such as `netcarve.engine:Engine.run`."""
    module, _, attributes = name.partition(":")
    thing = importlib.import_module(module)
    for attribute in attributes.split("."):
        thing = getattr(thing, attribute)
    return thing


def parameters(function):
    """Return each public parameter as `NAME KIND` or `NAME KIND DEFAULT`."""
    described = []
    for name, parameter in inspect.signature(function).parameters.items():
        kind, default = parameter.kind.name.lower(), parameter.default
        if name == "self" or name.startswith("_"):
            continue
        if kind.startswith("var_"):
            described.append(f"* {kind}")  # no caller can use its name
        elif default is parameter.empty:
            described.append(f"{name} {kind}")
        else:
            described.append(f"{name} {kind} {'<function>' if callable(default) else repr(default)}")
    return described


def commands(command=None, name="netcarve"):
    """Return the arguments, in order, and the flags of every command."""
    command = command or typer.main.get_command(app)
    arguments = []
    flags = {}
    for parameter in command.params:
        about = {"default": parameter.default, "required": parameter.required}
        if parameter.param_type_name == "argument":
            arguments.append(about | {"count": parameter.nargs})
        else:
            about |= {"takes_value": not parameter.is_flag, "repeats": parameter.multiple}
            flags |= dict.fromkeys([*parameter.opts, *parameter.secondary_opts], about)
    for flag in command.context_settings.get("help_option_names", ()):
        flags[flag] = {"required": False}
    described = {name: {"arguments": arguments, "flags": flags}}
    for subname, subcommand in getattr(command, "commands", {}).items():
        described |= commands(subcommand, f"{name} {subname}")
    return described
