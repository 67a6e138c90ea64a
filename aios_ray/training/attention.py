"""Attention within each row of a packed line, at a cost that follows the rows and not the line.

Stock attention keeps packed rows apart with a mask of the line's length squared, and computes all of it.
"""

from typing import Any

import torch
from torch import nn
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

BY_ROW = "aios_by_row"

_UNSUPPORTED = ("softcap", "s_aux", "position_bias")


class Unsupported(Exception):
    """The model asks for something that this attention does not do."""


def row_arguments(lengths: torch.Tensor, device: torch.device) -> dict[str, Any]:
    """What to pass to the model, which hands it on to `attend`. `lengths` is on the CPU."""
    bounds = nn.functional.pad(lengths.cumsum(0), (1, 0)).to(device, torch.int32, non_blocking=True)
    return {"row_lengths": lengths, "row_bounds": bounds, "longest_row": int(lengths.max())}


def attend(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **given: Any,
) -> tuple[torch.Tensor, None]:
    """Takes `[1, heads, tokens, size]` and gives `[1, tokens, heads, size]`, as transformers expects."""
    if "row_lengths" not in given or attention_mask is not None or not getattr(module, "is_causal", True):
        raise Unsupported
    if any(given.get(name) is not None for name in _UNSUPPORTED):
        raise Unsupported
    if "windows_seen" in given:
        given["windows_seen"].add(sliding_window)
    in_bf16 = query.is_cuda and torch.is_autocast_enabled("cuda")
    size = query.shape[-1]
    if not (in_bf16 and not dropout and size == value.shape[-1] and size <= 256 and size % 8 == 0):
        return _row_by_row(query, key, value, given["row_lengths"], dropout, scaling, sliding_window), None
    # Autocast does not reach into this operator, and rotary embeddings leave query and key in fp32.
    query, key, value = (
        part[0].transpose(0, 1).to(torch.bfloat16).contiguous() for part in (query, key, value)
    )
    bounds, longest = given["row_bounds"], given["longest_row"]
    output = varlen_attn(
        *(query, key, value, bounds, bounds, longest, longest),
        scale=scaling,
        # A window counts the token itself in transformers, but not here. The default is not causal.
        window_size=(sliding_window - 1 if sliding_window else -1, 0),
        enable_gqa=query.shape[1] != key.shape[1],
    )
    assert isinstance(output, torch.Tensor)
    return output.unsqueeze(0), None


@torch.compiler.disable
def _row_by_row(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    lengths: torch.Tensor,
    dropout: float,
    scale: float | None,
    window: int | None,
) -> torch.Tensor:
    if query.is_cuda:  # There, only the flash kernel takes grouped heads; the others would fall back.
        key, value = (part.repeat_interleave(query.shape[1] // key.shape[1], 1) for part in (key, value))
    outputs = []
    for q, k, v in zip(*(part.split(lengths.tolist(), 2) for part in (query, key, value)), strict=True):
        mask = None
        if window and q.shape[2] > window:
            mask = q.new_ones(q.shape[2], q.shape[2], dtype=torch.bool).tril().triu(1 - window)
        output = scaled_dot_product_attention(
            q, k, v, mask, dropout, is_causal=mask is None, scale=scale, enable_gqa=not query.is_cuda
        )
        outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, 1)


AttentionInterface.register(BY_ROW, attend)
