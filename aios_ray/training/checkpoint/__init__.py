"""Saving the training state in the background, and reading it back on any mesh."""

from aios_ray.training.checkpoint.load import Reader, resume
from aios_ray.training.checkpoint.save import Saver
from aios_ray.training.checkpoint.shards import Tensors

__all__ = ["Reader", "Saver", "Tensors", "resume"]
