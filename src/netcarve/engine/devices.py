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
    if count == 1:
        return torch.cuda.current_device()
    if _count("cuda") == 1 and "LOCAL_WORLD_SIZE" not in os.environ:
        return 0  # a scheduler may show each process only its own card
    if _count("cuda") < count:
        raise InputError(
            f"{count} processes need a card each, but this machine has {_count('cuda')}. Start fewer, or use the CPU."
        )
    return rank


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


def model_name(device: torch.device) -> str:
    """Return the name of a card, or the instructions of a processor."""
    if device.type in ("cuda", "xpu"):
        return getattr(torch, device.type).get_device_name(device)
    if device.type == "cpu":
        return torch.backends.cpu.get_cpu_capability() + (" with bfloat16" if has_bfloat16(device) else "")
    return device.type


def probe(device: torch.device) -> Probe:
    """Try a device for real: a card can be listed, yet full or unsupported."""
    if device.type == "cpu":
        return Probe(device, f"{host.cores()} cores", host.free_memory())
    name = device.type
    free = free_memory(device)
    problem = None
    try:
        name = model_name(device)
        if free < LEAST_FREE:
            problem = _too_full(free)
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
    *cards, cpu = present()
    listed = _free_by_driver(cards)
    # Trying a card opens a context on it, which takes some hundred MB. So only the best is tried, until one works.
    full = [card for card in cards if listed.get(card, LEAST_FREE) < LEAST_FREE]
    passed_over = [Probe(card, card.type, listed[card], _too_full(listed[card])) for card in full]
    for card in sorted((card for card in cards if card not in full), key=lambda card: -listed.get(card, 0)):
        tried = probe(card)
        if not tried.problem:
            return tried, passed_over
        passed_over.append(tried)
    return probe(cpu), passed_over


def _too_full(free: int) -> str:
    return f"has only {format_bytes(free)} free; other processes hold the rest"


def _free_by_driver(cards: list[torch.device]) -> dict[torch.device, int]:
    """Return the free bytes of those CUDA cards that nvidia-smi knows, if there are several to choose from."""
    cards = [card for card in cards if card.type == "cuda"]
    if len(cards) < 2:
        return {}
    query = ["nvidia-smi", "--query-gpu=uuid,memory.free", "--format=csv,noheader,nounits"]
    try:
        report = subprocess.run(query, capture_output=True, text=True, timeout=20, check=False).stdout
        uuids = {card: str(torch.cuda.get_device_properties(card).uuid) for card in cards}
    except (OSError, RuntimeError, subprocess.TimeoutExpired):
        return {}
    mebibytes = dict(re.findall(r"GPU-(\S+), *(\d+)", report))
    return {card: int(mebibytes[uuid]) * 2**20 for card, uuid in uuids.items() if uuid in mebibytes}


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


def pytorch_runs_bfloat16() -> bool:
    """Return whether PyTorch has vector code for bfloat16 convolutions on this processor, quick or not."""
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def processor() -> str:
    """Describe the processor well enough to tell whether a timing on it still holds."""
    return ascii(sorted(torch.cpu.get_capabilities().items()))


def wait_for(device: torch.device) -> None:
    if device.type in ("cuda", "xpu"):
        getattr(torch, device.type).synchronize(device)
    elif device.type == "mps":
        torch.mps.synchronize()
