"""Trying the fast paths on the real model at start-up. One that changes the result is not used."""

import traceback
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from aios_ray.batching.batch import Batch
from aios_ray.batching.shares import MicroBatch, micro_batch
from aios_ray.batching.shuffle import noise
from aios_ray.training.attention import BY_ROW, Unsupported
from aios_ray.training.group import Group
from aios_ray.training.scorer import Scorer

_LENGTHS = np.array([7, 9, 9])
_TOLERANCE = {"fp32": 1e-3, "bf16": 0.1}


class Findings(NamedTuple):
    notes: list[str]
    unused_weights: bool
    """Whether a pass may leave some trained weights without a gradient."""


class _Pass(NamedTuple):
    loss: torch.Tensor
    states: torch.Tensor
    """What the output layer got, for the last two rows."""
    embedded: torch.Tensor


def probe(scorer: Scorer, group: Group, longest_row: int) -> Findings:
    """Set `scorer` to the fastest way that gives what the model gives for each row alone.

    All workers make the same passes and take the same decisions, as FSDP needs.
    """
    model = scorer.model
    config = model.config.get_text_config()
    tokens = (noise(_LENGTHS.sum(), 0) % np.uint64(min(config.vocab_size, 1000))).astype(np.uint32)
    batch = Batch.empty(_LENGTHS, np.array([0, 3]))
    batch.tokens[:] = tokens
    batch.predicted[_LENGTHS[0] :] = True
    batch.predicted[batch.starts[:-1]] = False
    apart, packed = micro_batch(batch, np.array([1, 2]), False), micro_batch(batch, np.arange(3), True)

    scorer.eval()
    scorer.packs = scorer.chunks = False
    with torch.no_grad():
        reference = _run(scorer, apart)
        scorer.chunks = True
        scorer.chunks = not group.any(not torch.allclose(_run(scorer, apart).loss, reference.loss, rtol=1e-5))
    notes = [] if scorer.chunks else ["This model shapes its logits in its own way, so they are not chunked."]

    scorer.packs = True
    stock = config._attn_implementation
    by_row = not group.any(not _use_attention_by_row(scorer, packed, longest_row))
    if not (by_row and _isolates(scorer, group, packed, reference)):
        if config._attn_implementation != stock:
            model.set_attn_implementation(stock)
        scorer.packs = _isolates(scorer, group, packed, reference)
        if scorer.packs:
            notes.append(f"This model needs its own attention ({stock}), which is slower on long sequences.")
    if not scorer.packs:
        notes.append(
            f"Warning: {config.model_type} lets packed rows see each other, so it is trained unpacked: "
            "each step has the same rows, computed apart."
        )
    unused = any(weight.requires_grad and weight.grad is None for weight in scorer.parameters())
    scorer.zero_grad()
    scorer.train()
    return Findings(notes, group.any(unused))


def _use_attention_by_row(scorer: Scorer, packed: MicroBatch, longest_row: int) -> bool:
    """Switch to it, unless the model needs a mask: without one, only a window that it passes on is kept."""
    model = scorer.model
    config = model.config.get_text_config()
    chunk = getattr(config, "attention_chunk_size", None)
    if not (model.is_backend_compatible() and model._supports_sdpa) or (chunk and chunk < longest_row):
        return False
    model.set_attn_implementation(BY_ROW)
    seen: set[int | None] = set()
    try:
        with torch.no_grad():
            scorer(packed, windows_seen=seen)
    except (torch.OutOfMemoryError, torch.distributed.DistError):
        raise
    except (Unsupported, RuntimeError):  # The latter: this build of torch has no kernel for this GPU.
        traceback.print_exc()
        if isinstance(scorer, FSDPModule):  # It was left in the middle of a pass.
            scorer.reset_iter_state()
        return False
    window = getattr(config, "sliding_window", None)
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    return bool(seen) and (not (window and slides and window < longest_row) or window in seen)


def _isolates(scorer: Scorer, group: Group, packed: MicroBatch, reference: _Pass) -> bool:
    """Whether the last rows give the same as alone, and owe nothing at all to the first.

    Rounding can hide a small leak from the comparison, but the gradient across a boundary is exactly zero.
    """
    found = _run(scorer, packed)
    # The weights' own gradients are most of the work. Only FSDP's hooks and DDP's set-up need them.
    alone = group.size == 1 and not isinstance(scorer, FSDPModule)
    found.loss.backward(inputs=[found.embedded] if alone else None)
    assert found.embedded.grad is not None
    leaks = bool(found.embedded.grad[0, : _LENGTHS[0]].any())
    difference = (found.states - reference.states).norm() / reference.states.norm()
    return not group.any(leaks or bool(difference > _TOLERANCE[scorer.precision]))


def _run(scorer: Scorer, micro: MicroBatch) -> _Pass:
    embedded, states = [], []

    def after_embedding(_module: nn.Module, _inputs: Any, output: torch.Tensor) -> torch.Tensor:
        if torch.is_grad_enabled():
            output.requires_grad_().retain_grad()
        embedded.append(output)
        return output.clone()

    with (
        scorer.model.get_input_embeddings().register_forward_hook(after_embedding),
        scorer.model.get_output_embeddings().register_forward_pre_hook(
            lambda _, given: states.append(given[0])
        ),
    ):
        loss = scorer(micro)
    return _Pass(loss, states[0].detach().flatten(0, -2)[-_LENGTHS[1:].sum() :].float(), embedded[0])
