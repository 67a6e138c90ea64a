"""The model of a run, made ready in the same way for training and for an export."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from transformers import PreTrainedModel

from aios_ray.cache.read.dataset import Dataset
from aios_ray.runs.run import Run
from aios_ray.runs.run_spec import RunSpec
from aios_ray.training.model import lora
from aios_ray.training.model.loading import download, new_tags, open_model, seed_tags

if TYPE_CHECKING:
    from peft import PeftModel


@dataclass(frozen=True)
class LoadedModel:
    """A run's model at its start, with all that its export needs."""

    run: Run
    pin: RunSpec
    dataset: Dataset
    folder: Path
    model: PreTrainedModel
    adapted: "PeftModel | None"
    """peft's view of `model`, under LoRA."""
    names: list[str]
    """The tensors of the plain model, a tied one only once."""

    @classmethod
    def open(cls, run: Run, pin: RunSpec, dataset: Dataset, trust_remote_code: bool) -> "LoadedModel":
        folder = download(pin.model, trust_remote_code)
        model = open_model(folder, trust_remote_code)
        once: dict[int, str] = {}
        for name, tensor in model.state_dict(keep_vars=True).items():
            once.setdefault(id(tensor), name)
        tags = new_tags(folder, dataset)
        seed_tags(model, tags)
        torch.manual_seed(pin.train["seed"])  # Every worker must draw the same adapters.
        adapted = lora.add_adapters(model, pin.lora_settings, tags) if pin.lora_settings else None
        return cls(run, pin, dataset, folder, model, adapted, list(once.values()))
