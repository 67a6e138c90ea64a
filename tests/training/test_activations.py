"""The estimate of a layer's activations, held to what autograd really keeps."""

import numpy as np
import pytest
import torch
from aios_ray.training.attention import BY_ROW
from aios_ray.training.scorer import Scorer
from transformers import LlamaConfig, LlamaForCausalLM

from aios_ray.batching.batch import Batch
from aios_ray.batching.shares import micro_batch
from aios_ray.job.train import LoraSettings
from aios_ray.runs.base_model import Shape
from aios_ray.runs.memory import layer_bytes
from aios_ray.training.lora import add_adapters

HIDDEN, MLP = 64, 224


def kept_bytes(layers, tokens, precision, weights):
    sizes = {"hidden_size": HIDDEN, "intermediate_size": MLP, "num_hidden_layers": layers, "vocab_size": 8}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=1))
    if weights != "fp32":
        model.bfloat16()
    if weights == "lora":
        add_adapters(model, LoraSettings(rank=1), [])
    model.set_attn_implementation(BY_ROW)
    batch = Batch.empty(np.array([tokens]), np.array([0, 1]))
    batch.predicted[1:] = True
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        Scorer(model, torch.device("cpu"), precision).train()(micro_batch(batch, np.arange(1), True))
    return sum(storage.nbytes() for storage in kept.values())


@pytest.mark.parametrize(
    ("precision", "weights"), [("fp32", "fp32"), ("bf16", "fp32"), ("bf16", "bf16"), ("bf16", "lora")]
)
def test_the_estimate_is_just_above_what_a_layer_keeps(precision, weights):
    def by_one_token(layers):
        return kept_bytes(layers, 9, precision, weights) - kept_bytes(layers, 8, precision, weights)

    shape = Shape(0, 1, HIDDEN, MLP, 8, None, True)
    estimate = layer_bytes(shape, 4 if precision == "fp32" else 2, weights == "fp32")
    assert 0.87 * estimate < by_one_token(3) - by_one_token(2) <= estimate
