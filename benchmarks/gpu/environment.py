"""The variables that every side inherits: one GPU, no network, no cluster, and aios from this checkout."""

import os
import tomllib
from importlib.metadata import distributions
from pathlib import Path

from benchmarks.measure import ROOT


def set_environment(folder: Path) -> None:
    os.environ.pop("RAY_ADDRESS", None)
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")
    os.environ.update(HF_HUB_OFFLINE="1", AIOS_SCRATCH=str(folder / "scratch"))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    if not any(distributions(name=project["name"])):
        _declare_installed(folder / "site", project["name"], project["version"])


def _declare_installed(site: Path, name: str, version: str) -> None:
    """Write the metadata that installing would. A run records aios's version, and reads it from there."""
    record = site / f"{name.replace('-', '_')}-{version}.dist-info"
    record.mkdir(parents=True, exist_ok=True)
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(site)]))
