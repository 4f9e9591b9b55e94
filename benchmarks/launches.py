"""Counts the operations that one training step launches on a device. No card is needed: the device is simulated.

    python benchmarks/launches.py

Views and empty tensors launch nothing, and do not count. An operation on a list of tensors counts once.
"""

import sys
from pathlib import Path

from measuring import print_row

from netcarve.engine.runtime import Runtime
from netcarve.job.commands.check.base import Bench
from netcarve.job.commands.check.steps import NETWORKS, audited_step


def main():
    sys.path.append(str(Path(__file__).parent.with_name("tests")))
    from simulated_device import DEVICE

    bench = Bench(Runtime(str(DEVICE), "fp32", 1, "plain", True), Path(), is_quick=True)
    print_row("network", "operations", "copies from the host", "waits")
    for name in NETWORKS:
        audit = audited_step(name, bench)
        print_row(name, sum(one.device != "cpu" for one in audit.launches), len(audit.copies), len(audit.waits))


if __name__ == "__main__":
    main()
