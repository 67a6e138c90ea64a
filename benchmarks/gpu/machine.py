"""The device and the versions that a result belongs to. Run as a module, it prints them as JSON."""

import importlib.metadata

import msgspec

from benchmarks.gpu.commands import Commands

_PACKAGES = ("torch", "transformers", "peft", "trl", "liger-kernel")


class Machine(msgspec.Struct):
    device: str
    gpu_bytes: int | None
    """None without a GPU."""
    versions: dict[str, str]

    def __str__(self) -> str:
        return "; ".join([self.device, ", ".join(map(" ".join, self.versions.items()))])


def find_machine(commands: Commands) -> Machine:
    """Asks another process, since CUDA would hold GPU memory in this one for as long as the sides run."""
    return msgspec.json.decode(commands.python("-m", __name__), type=Machine)


def _this_machine() -> Machine:
    import torch

    versions = {name: _version(name) for name in _PACKAGES}
    if not torch.cuda.is_available():
        return Machine("CPU", None, versions)
    gpu = torch.cuda.get_device_properties(0)
    return Machine(gpu.name, gpu.total_memory, versions)


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "missing"


if __name__ == "__main__":
    print(msgspec.json.encode(_this_machine()).decode())
