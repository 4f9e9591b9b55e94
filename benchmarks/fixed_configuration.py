"""netcarve's own fine-tuning of one given configuration, with none of the choosing.

    python benchmarks/fixed_configuration.py TASK_DIR --seconds 120 [--backbone NAME] [--side 224] [--short] [--mirror]

The defaults are the configuration that portfolio.py finds to be best on average.
The time includes starting Python and exporting, as a search's does. It prints one line of JSON.
"""

import argparse
import json
import shutil
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import psutil

import netcarve
from netcarve.methods.auto import selection
from netcarve.methods.auto.backbone import Backbone
from netcarve.methods.auto.selection import Selection

KEPT_BY_CROP = 0.75  # what the survey finds for most tasks
WORK_A_SECOND = 70e9  # this sizes the one probe, which the head is fitted by


def without_choices(is_short: bool, mirror: bool) -> ExitStack:
    """Put fixed answers in place of the survey, leave one candidate, and hold no trials."""
    passes, fails = (1.0, 0.5), (0.0, 1.0)
    evidence = {"mirror": passes if mirror else fails, "vflip": fails, "crop": (KEPT_BY_CROP, 1.0), "fade": fails}
    candidates = Backbone.candidates

    def one_candidate(backbone, side):
        return [candidate for candidate in candidates(backbone, side) if candidate.is_short == is_short][:1]

    stack = ExitStack()
    stack.enter_context(mock.patch.object(selection, "survey", lambda backbone: (evidence, WORK_A_SECOND)))
    stack.enter_context(mock.patch.object(Backbone, "candidates", one_candidate))
    stack.enter_context(mock.patch.object(Selection, "_contenders", lambda self, probes, _: [self.checks.best(probes)]))
    return stack


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task", type=Path)
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--max-latency", type=float, help="in milliseconds")
    parser.add_argument("--backbone", default="mobilenetv4_small")
    parser.add_argument("--side", type=int, default=224)
    parser.add_argument("--short", action="store_true", help="leave the last stage out")
    parser.add_argument("--mirror", action="store_true")
    parser.add_argument("--split", default="test", help="the folder to measure on")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch, without_choices(args.short, args.mirror):
        spent = time.time() - psutil.Process().create_time()
        run = netcarve.search(
            shutil.copytree(args.task / "train", Path(scratch, "pictures")),
            time=args.seconds - spent,
            max_latency=args.max_latency,
            pretrained=args.backbone,
            image_size=args.side,
            teacher="none",
            int8=False,
            no_test=True,
            metric="accuracy",
            seed=args.seed,
            device="cpu",
            out=Path(scratch, "run"),
            progress=False,
        )
        accuracy = run.evaluate(args.task / args.split)["accuracy"]
        print(json.dumps({"accuracy": accuracy, **{key: run.result[key] for key in ("latency_ms", "epochs")}}))


if __name__ == "__main__":
    main()
