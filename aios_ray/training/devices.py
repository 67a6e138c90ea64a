"""What differs between a CPU and a GPU."""

from contextlib import AbstractContextManager, nullcontext

import psutil
import torch

from aios_ray.errors import UsageError
from aios_ray.runs.run_spec import Precision

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def resolve_precision(setting: str, device: torch.device) -> Precision:
    """Return what `train.precision` means on `device`."""
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    if setting == "bf16" and device.type == "cuda" and not has_bf16:
        raise UsageError(
            f"{torch.cuda.get_device_name(device)} has no bf16. Use other GPUs, or set train.precision=fp32 "
            "(with --restart, if the run has begun)."
        )
    return "bf16" if setting == "bf16" or (setting == "auto" and has_bf16) else "fp32"


def autocast(device: torch.device, precision: str) -> AbstractContextManager[object]:
    """Return autocast for `precision`. Weights need none, but some models mix in fp32 buffers."""
    if precision == "bf16" and torch.amp.is_autocast_available(device.type):
        return torch.autocast(device.type, torch.bfloat16)
    return nullcontext()


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy a CPU tensor to `device` without a sync, which on a GPU needs pinned memory."""
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def random_state(device: torch.device) -> torch.Tensor:
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def usable_bytes(device: torch.device) -> int:
    """Return a GPU's memory less what other programs hold, or all of this machine's."""
    if device.type != "cuda":
        return psutil.virtual_memory().total
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
