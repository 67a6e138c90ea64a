"""The variables that every side inherits: one GPU, no network and no cluster."""

import os
from pathlib import Path


def set_environment(folder: Path) -> None:
    os.environ.pop("RAY_ADDRESS", None)
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")
    os.environ.update(HF_HUB_OFFLINE="1", AIOS_SCRATCH=str(folder / "scratch"))
