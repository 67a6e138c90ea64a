"""What is known of each kind of GPU, from NVIDIA's data sheets."""

import re
from typing import NamedTuple


class Gpu(NamedTuple):
    memory_bytes: int
    bf16_flops: float
    """The dense peak. 0 for a GPU without bf16."""


H100 = Gpu(80 << 30, 989e12)

_BY_NAME = {
    "H100 PCIe": Gpu(80 << 30, 756e12),
    "H100 NVL": Gpu(94 << 30, 835e12),
    "H100": H100,
    "H200 NVL": Gpu(141 << 30, 835e12),
    "H200": Gpu(141 << 30, 989e12),
    "B200": Gpu(180 << 30, 2250e12),
    "A100": Gpu(80 << 30, 312e12),
    "L40S": Gpu(48 << 30, 362e12),
    "A10G": Gpu(24 << 30, 70e12),
    "L4": Gpu(24 << 30, 121e12),
    "T4": Gpu(16 << 30, 0),
}


def find_gpu(name: str) -> Gpu | None:
    """Return the GPU that torch or Ray calls `name`, such as `NVIDIA H100 80GB HBM3` or `H100`."""
    return next((gpu for known, gpu in _BY_NAME.items() if re.search(rf"{known}\b", name)), None)
