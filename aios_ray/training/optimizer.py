"""AdamW and its schedule."""

import math

import torch
from torch import nn

from aios_ray.job import TrainSettings

MOMENTS = ("exp_avg", "exp_avg_sq")


def adamw(model: nn.Module, train: TrainSettings) -> torch.optim.AdamW:
    """With its state already made, so that a checkpoint can be read into it, and memory runs out at once."""
    decayed: list[nn.Parameter] = []
    spared: list[nn.Parameter] = []
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            is_matrix = weight.ndim > 1 and not name.endswith("bias") and "norm" not in name.lower()
            (decayed if is_matrix else spared).append(weight)
    groups = [
        {"params": decayed, "weight_decay": train.weight_decay},
        {"params": spared, "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, train.learning_rate, train.betas, train.epsilon, fused=True)
    for weight in decayed + spared:
        moments = {moment: torch.zeros_like(weight) for moment in MOMENTS}
        optimizer.state[weight] = {"step": torch.zeros((), device=weight.device), **moments}
    return optimizer


def learning_rate(train: TrainSettings, step: int, steps: int) -> float:
    """The rate of `step`, from 1. Neither the first step nor the last is wasted at a rate of zero."""
    warmup = train.warmup_steps
    if warmup is None:
        warmup = math.ceil(round(train.warmup_fraction * steps, 6))
    if step <= warmup:
        return train.learning_rate * step / warmup
    done = (step - 1 - warmup) / (steps - warmup)
    left = {"linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2, "constant": 1}[train.schedule]
    floor = train.final_learning_rate_fraction
    return train.learning_rate * (floor + (1 - floor) * left)
