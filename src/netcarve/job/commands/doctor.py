"""netcarve doctor: this machine's devices, driver and kernels."""

from typing import Any

import torch

from netcarve import kernels
from netcarve.engine import devices
from netcarve.job.settings import versions


def examine_machine() -> dict[str, Any]:
    probes = [devices.probe(device) for device in devices.present()]
    problems = [f"{probe.device} {probe.problem}." for probe in probes if probe.problem]
    if driver_problem := devices.driver_problem():
        problems.append(driver_problem)
    return {
        "versions": versions(),
        "devices": [
            {"device": str(p.device), "name": p.name, "free_bytes": p.free, "bfloat16": devices.has_bfloat16(p.device)}
            for p in probes
        ],
        "auto_device": str(devices.usable("auto")[0].device),
        "cuda_build": torch.version.cuda,
        "kernels": kernels.describe(),
        "problems": problems,
    }
