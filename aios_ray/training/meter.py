"""How fast a step was, and how much memory it took."""

import math

import psutil
import torch
from transformers import PreTrainedModel

from aios_ray.batching.micro_batches import FlopCounter
from aios_ray.gpus import find_gpu
from aios_ray.job import TrainSettings


def peak_flops_of(device: torch.device) -> float | None:
    """Return the dense bf16 peak of `device`, if it is a known GPU."""
    gpu = find_gpu(torch.cuda.get_device_name(device)) if device.type == "cuda" else None
    return gpu.bf16_flops if gpu else None


def gpu_count() -> int:
    return torch.cuda.device_count()


def gpu_bytes(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).total_memory


def allowed_gpu_bytes(device: torch.device, train: TrainSettings) -> int:
    """Return a GPU's memory, or `train.gpu_memory_gb` if that is less."""
    return int(min(gpu_bytes(device), (train.gpu_memory_gb or math.inf) * 2**30))


def peak_memory(device: torch.device) -> int:
    """On a GPU, the most that was allocated since the last call; on a CPU, what the process holds now."""
    if device.type != "cuda":
        return psutil.Process().memory_info().rss
    peak = torch.cuda.max_memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    return peak


def cost_of(model: PreTrainedModel) -> FlopCounter:
    """Return the arithmetic that rows need: no padding, no recomputation, and logits only at labels."""
    config = model.config.get_text_config()
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    tables = {*head.parameters(), *embedding.parameters()}
    experts = getattr(config, "num_experts", None) or getattr(config, "num_local_experts", None)
    active = (getattr(config, "num_experts_per_tok", None) or 1) / experts if experts else 1

    def flops(weight: torch.Tensor) -> int:
        """Forward, the input's gradient, and the weight's own."""
        return weight.numel() * (6 if weight.requires_grad else 4)

    per_token = sum(
        flops(weight) * (active if ".experts." in name else 1)
        for name, weight in model.get_decoder().named_parameters()
        if weight not in tables
    )
    heads = getattr(config, "num_attention_heads", 0)
    width = heads and heads * (getattr(config, "head_dim", None) or config.hidden_size // heads)
    per_pair = 12 * getattr(config, "num_hidden_layers", 0) * width
    return FlopCounter(per_token, sum(map(flops, head.parameters())), per_pair)
