"""Which devices there are, whether they work, and how much memory they have free."""

import os
import re
import shutil
import subprocess
import warnings
from dataclasses import dataclass
from typing import Any

import torch

from netcarve.engine import host, processes
from netcarve.errors import InputError, first_line
from netcarve.units import format_bytes

Device = str | torch.device | None
LEAST_FREE = 1_000_000_000  # on a card: the context, the libraries' workspaces and a small run


@dataclass(frozen=True)
class Probe:
    device: torch.device
    name: str
    free: int
    problem: str | None = None


def _count(device_type: str) -> int:
    backend: Any = getattr(torch, device_type, None)
    if not hasattr(backend, "is_available"):
        return 0
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # a driver's complaint: `driver_problem` reports it
        return backend.device_count() if backend.is_available() else 0


def present() -> list[torch.device]:
    cards = [torch.device(name, index) for name in ("cuda", "mps", "xpu") for index in range(_count(name))]
    return [*cards, torch.device("cpu")]


def _card_of_process() -> int:
    rank, count = processes.place()
    if 0 < _count("cuda") < count:
        raise InputError(
            f"{count} processes need a card each, but this machine has {_count('cuda')}. Start fewer, or use the CPU."
        )
    return rank if count > 1 else torch.cuda.current_device()


def named(device: str | torch.device) -> torch.device:
    """Return the device with its index filled in, or raise an error that names the devices present."""
    try:
        parsed = torch.device(device)
        if parsed.type in ("cpu", "meta"):
            return torch.device(parsed.type)
        if (parsed.index or 0) < _count(parsed.type):
            if parsed.index is not None:
                return parsed
            return torch.device(parsed.type, _card_of_process() if parsed.type == "cuda" else 0)
    except (RuntimeError, TypeError):
        pass
    message = f"There is no device {str(device)!r}. Choose one of those present: {', '.join(map(str, present()))}."
    hint = driver_problem() if str(device).startswith("cuda") else None
    raise InputError(f"{message} {hint}" if hint else message)


def free_memory(device: torch.device) -> int:
    """Return the bytes that this process could still allocate, counting what PyTorch holds in its cache."""
    if device.type == "cuda":
        try:
            cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
            return torch.cuda.mem_get_info(device)[0] + cached
        except RuntimeError:  # too full even to start a context on
            return 0
    if device.type == "mps":
        allowed = torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
        return min(allowed, host.free_memory())
    return host.free_memory() // processes.place()[1]


def probe(device: torch.device) -> Probe:
    """Try a device for real: a card can be listed, yet full or unsupported."""
    if device.type == "cpu":
        return Probe(device, f"{host.cores()} cores", host.free_memory())
    name = device.type
    free = free_memory(device)
    problem = None
    try:
        if device.type == "cuda":
            name = torch.cuda.get_device_name(device)
        if free < LEAST_FREE:
            problem = f"has only {format_bytes(free)} free; other processes hold the rest"
        else:
            torch.ones(8, device=device).sum().item()
    except RuntimeError as error:
        problem = f"has {format_bytes(free)} free, but fails: {first_line(error)}"
    return Probe(device, name, free, problem)


def usable(device: Device) -> tuple[Probe, list[Probe]]:
    """Return the named device or, for "auto", the working card with most memory free; and the cards that fail."""
    if processes.place()[1] > 1 and device in (None, "auto"):
        device = "cuda" if _count("cuda") else "cpu"
    if device not in (None, "auto"):
        chosen = probe(named(device or "cpu"))
        if chosen.problem:
            raise InputError(f"{chosen.device} {chosen.problem}. Free it, or choose another with --device.")
        return chosen, []
    *cards, cpu = map(probe, present())
    working = [card for card in cards if not card.problem]
    return max(working, key=lambda card: card.free, default=cpu), [card for card in cards if card.problem]


def driver_problem() -> str | None:
    """Return why PyTorch cannot use this machine's NVIDIA card, or None if it can or there is none."""
    tool = shutil.which("nvidia-smi")
    if not tool or torch.version.hip:
        return None
    try:
        report = subprocess.run([tool], capture_output=True, text=True, timeout=20, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"nvidia-smi does not answer ({error}). Reinstall the NVIDIA driver."
    if report.returncode:
        reason = first_line(report.stdout + report.stderr)
        return f"The NVIDIA driver does not work ({reason}). Reboot, or reinstall the driver."
    version = re.search(r"CUDA (?:UMD )?Version:\s*(?P<full>(?P<major>\d+)\.\d+)", report.stdout)
    if not version or _count("cuda"):
        return None
    driver = f"The NVIDIA driver supports CUDA {version['full']}"
    if torch.version.cuda is None:
        return f"{driver}, but this PyTorch is a CPU build. Install a CUDA {version['major']} build of PyTorch."
    if int(torch.version.cuda.split(".")[0]) > int(version["major"]):
        return (
            f"{driver}, but this PyTorch was built for CUDA {torch.version.cuda}. "
            f"Update the driver, or install a CUDA {version['major']} build of PyTorch."
        )
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return f"{driver}, but PyTorch sees no card. Check CUDA_VISIBLE_DEVICES, which is {visible!r}."


def has_bfloat16(device: torch.device) -> bool:
    """Return whether the hardware computes in bfloat16. Emulating it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    checks = ("_is_avx512_bf16_supported", "_is_amx_tile_supported")
    return device.type == "cpu" and any(getattr(torch.cpu, name)() for name in checks if hasattr(torch.cpu, name))


def wait_for(device: torch.device) -> None:
    if device.type in ("cuda", "xpu"):
        getattr(torch, device.type).synchronize(device)
    elif device.type == "mps":
        torch.mps.synchronize()
