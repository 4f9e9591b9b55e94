"""Which devices there are, whether they work, and how much memory they have free."""

import os
import re
import shutil
import subprocess
import warnings
from dataclasses import dataclass

import torch

from netcarve.engine import host, processes
from netcarve.errors import InputError
from netcarve.units import format_bytes

Device = str | torch.device | None
LEAST_FREE = 1_000_000_000  # on a card: the context, the libraries' workspaces and a small run


@dataclass(frozen=True)
class Probe:
    device: torch.device
    name: str
    free: int
    problem: str | None = None


def _count(kind: str) -> int:
    backend = getattr(torch, kind, None)
    if not hasattr(backend, "is_available"):
        return 0
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # a driver's complaint: `driver_problem` reports it
        return getattr(torch, kind).device_count() if getattr(torch, kind).is_available() else 0


def present() -> list[torch.device]:
    cards = [torch.device(kind, index) for kind in ("cuda", "mps", "xpu") for index in range(_count(kind))]
    return [*cards, torch.device("cpu")]


def _own_card() -> int:
    rank, count = processes.place()
    if count > _count("cuda") > 0 and count > 1:
        raise InputError(
            f"{count} processes need a card each, but this machine has {_count('cuda')}. Start fewer, or use the CPU."
        )
    return rank if count > 1 else torch.cuda.current_device()


def named(device: str | torch.device) -> torch.device:
    """The device with its index filled in, or an error that names those present."""
    try:
        wanted = torch.device(device)
        if wanted.type in ("cpu", "meta"):
            return torch.device(wanted.type)
        if (wanted.index or 0) < _count(wanted.type):
            index = _own_card() if wanted.type == "cuda" and wanted.index is None else 0
            return torch.device(wanted.type, index if wanted.index is None else wanted.index)
    except (RuntimeError, TypeError):
        pass
    hint = driver_problem() if str(device).startswith("cuda") else None
    raise InputError(
        f"There is no device {str(device)!r}. Choose one of those present: "
        f"{', '.join(map(str, present()))}.{' ' + hint if hint else ''}"
    )


def free_memory(device: torch.device) -> int:
    """What this process could still allocate, counting what PyTorch holds in its cache."""
    if device.type == "cuda":
        try:
            cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
            return torch.cuda.mem_get_info(device)[0] + cached
        except RuntimeError:  # too full even to start a context on
            return 0
    if device.type == "mps":
        own = torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
        return min(own, host.free_memory())
    return host.free_memory() // processes.place()[1]


def probe(device: torch.device) -> Probe:
    """Try a device for real: a card can be listed, yet full or unsupported."""
    if device.type == "cpu":
        return Probe(device, f"{host.cores()} cores", host.free_memory())
    name, free, problem = device.type, free_memory(device), None
    try:
        if device.type == "cuda":
            name = torch.cuda.get_device_name(device)
        if free < LEAST_FREE:
            problem = f"has only {format_bytes(free)} free; other processes hold the rest"
        else:
            torch.ones(8, device=device).sum().item()
    except RuntimeError as error:
        problem = f"has {format_bytes(free)} free, but fails: {str(error).splitlines()[0]}"
    return Probe(device, name, free, problem)


def usable(device: Device) -> tuple[Probe, list[Probe]]:
    """The named device or, for "auto", the working card with most memory free. Also the cards passed over."""
    if processes.place()[1] > 1 and device in (None, "auto"):
        device = "cuda" if _count("cuda") else "cpu"
    if device not in (None, "auto"):
        found = probe(named(device or "cpu"))
        if found.problem:
            raise InputError(f"{found.device} {found.problem}. Free it, or choose another with --device.")
        return found, []
    *cards, cpu = map(probe, present())
    working = [card for card in cards if not card.problem]
    return max(working, key=lambda card: card.free, default=cpu), [card for card in cards if card.problem]


def driver_problem() -> str | None:
    """Why PyTorch cannot use the NVIDIA card that this machine has, if so."""
    if not (tool := shutil.which("nvidia-smi")) or torch.version.hip:
        return None
    try:
        report = subprocess.run([tool], capture_output=True, text=True, timeout=20, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"nvidia-smi does not answer ({error}). Reinstall the NVIDIA driver."
    if report.returncode:
        said = (report.stdout + report.stderr).strip().partition("\n")[0]
        return f"The NVIDIA driver does not work ({said}). Reboot, or reinstall the driver."
    if not (found := re.search(r"CUDA (?:UMD )?Version:\s*((\d+)\.\d+)", report.stdout)) or _count("cuda"):
        return None
    driver = f"The NVIDIA driver supports CUDA {found[1]}"
    if torch.version.cuda is None:
        return f"{driver}, but this PyTorch is a CPU build. Install a CUDA {found[2]} build of PyTorch."
    if int(torch.version.cuda.split(".")[0]) > int(found[2]):
        return (
            f"{driver}, but this PyTorch was built for CUDA {torch.version.cuda}. "
            f"Update the driver, or install a CUDA {found[2]} build of PyTorch."
        )
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return f"{driver}, but PyTorch sees no card. Check CUDA_VISIBLE_DEVICES, which is {visible!r}."


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware computes in bfloat16. Emulating it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    checks = ("_is_avx512_bf16_supported", "_is_amx_tile_supported")
    return device.type == "cpu" and any(getattr(torch.cpu, check, bool)() for check in checks)


def wait_for(device: torch.device) -> None:
    if device.type in ("cuda", "xpu"):
        getattr(torch, device.type).synchronize(device)
    elif device.type == "mps":
        torch.mps.synchronize()
