"""The FLOPs that MFU is computed from."""

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from aios_ray.batching.batch import Batch
from aios_ray.training.meter import flop_counter_of
from tests.training.reference import load


def test_flops_match_what_torch_counts(model):
    loaded, tokens = load(model(), attn_implementation="eager"), 16
    batch = Batch.empty(np.array([tokens]), np.array([0, 1]))
    batch.loss_mask[:] = True
    with FlopCounterMode(display=False) as counter:
        loaded(input_ids=torch.zeros(1, tokens, dtype=torch.long)).logits.sum().backward()
    # Eager attention also computes the half that its mask then hides.
    hidden = 12 * 2 * 32 * tokens * (tokens - 1) / 2
    assert flop_counter_of(loaded).of_rows(batch).sum() == pytest.approx(
        counter.get_total_flops() - hidden, rel=0.01
    )


def test_only_the_experts_that_a_token_reaches_are_counted(model):
    loaded = load(model("qwen3_moe"))
    config, all_experts = (
        loaded.config,
        sum(w.numel() for n, w in loaded.named_parameters() if ".experts." in n),
    )
    before = flop_counter_of(loaded).per_token
    config.num_experts_per_tok += 1
    assert flop_counter_of(loaded).per_token - before == pytest.approx(6 * all_experts / config.num_experts)


def test_attention_is_counted_under_a_family_s_own_names(model):
    loaded = load(model("gpt2"))
    assert flop_counter_of(loaded).per_pair == 12 * loaded.config.n_layer * loaded.config.n_embd
