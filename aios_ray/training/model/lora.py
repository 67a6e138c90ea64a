"""LoRA through peft: adding adapters, and merging them one tensor at a time."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors.torch import save_file
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from aios_ray.errors import UsageError
from aios_ray.job.train import LoraSettings
from aios_ray.runs.base_model import ModelOrigin

if TYPE_CHECKING:
    from peft import PeftModel

ReadTensor = Callable[[torch.Tensor], torch.Tensor]
"""A function from one of the model's parameters, which may be a shard, to its full trained value."""

_ADAPTER = "default"


def add_adapters(model: PreTrainedModel, lora: LoraSettings, tags: Iterable[int]) -> "PeftModel":
    """Freeze `model` and put adapters into it. The embedding rows of `tags` are trained too."""
    from peft import LoraConfig, get_peft_model
    from peft.tuners.lora import LoraLayer

    names = {module: name for name, module in model.named_modules()}
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    linear = {name: m for m, name in names.items() if type(m) in (nn.Linear, Conv1D) and m is not head}
    for wanted in lora.target_modules:
        if not any(f".{name}".endswith(f".{wanted}") for name in linear):
            choices = ", ".join(sorted({name.rpartition(".")[2] for name in linear}))
            raise UsageError(f"model.lora.target_modules: the model has no {wanted}. Choose from {choices}.")
    endings = tuple(f".{wanted}" for wanted in lora.target_modules) or ""
    targets = [name for name in linear if f".{name}".endswith(endings)]
    embeddings = [embedding] if head.weight is embedding.weight else [embedding, head]
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha or 2 * lora.rank,
        lora_dropout=lora.dropout,
        target_modules=targets,
        fan_in_fan_out=isinstance(linear[targets[0]], Conv1D),
        trainable_token_indices={names[layer]: sorted(tags) for layer in embeddings} if tags else None,
    )
    peft_model = get_peft_model(model, config)
    for module in model.modules():
        if isinstance(module, LoraLayer):
            module.cast_input_dtype_enabled = False  # Autocast would cast it back, and keep that copy.
    return peft_model


def merged(owner: Any, name: str, read: ReadTensor) -> torch.Tensor:
    """Return the tensor `name` of the layer that peft has wrapped in `owner`, with the adapter added in."""
    value = read(getattr(owner.get_base_layer(), name))
    if name != "weight":
        return value
    if hasattr(owner, "token_indices"):
        rows = read(owner.trainable_tokens_delta[_ADAPTER]).float()
        return value.float().index_copy(0, torch.tensor(owner.token_indices[_ADAPTER]).to(rows.device), rows)
    change = read(owner.lora_B[_ADAPTER].weight).float() @ read(owner.lora_A[_ADAPTER].weight).float()
    return value.float() + owner.scaling[_ADAPTER] * (change.T if owner.fan_in_fan_out else change)


def save_adapter(
    peft_model: "PeftModel", trained: dict[str, torch.Tensor], base: ModelOrigin, folder: Path
) -> None:
    from peft import get_peft_model_state_dict

    tensors = get_peft_model_state_dict(peft_model, trained, save_embedding_layers=False)
    config = peft_model.peft_config[_ADAPTER]
    config.base_model_name_or_path, config.revision, config.inference_mode = base.name, base.commit, True
    config.save_pretrained(str(folder))
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
