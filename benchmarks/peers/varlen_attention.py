"""torch's variable-length attention for TRL's padding-free batches, in place of the flash-attn package."""

import inspect

import torch
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

VARLEN = "torch_varlen"
"""transformers builds no mask for a name of ours, and looks for flash-attn only if the name says so."""

# torch 2.11 has no such argument, and its kernel takes grouped heads without being told.
_GROUPED = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


def attend(
    _module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    _attention_mask: None,
    *,
    scaling: float,
    cu_seq_lens_q: torch.Tensor,
    max_length_q: int,
    **_others: object,
) -> tuple[torch.Tensor, None]:
    """Takes `[1, heads, tokens, size]` and the collator's row bounds. Gives `[1, tokens, heads, size]`."""
    # Autocast does not reach into the kernel, and over fp32 weights rotary embeddings give fp32.
    query, key, value = (part.to(torch.bfloat16) for part in (query, key, value))
    if query.device.type == "cpu":
        lengths = [length for length in cu_seq_lens_q.diff().tolist() if length]
        rows = zip(*(part.split(lengths, 2) for part in (query, key, value)), strict=True)
        outputs = [
            scaled_dot_product_attention(*row, is_causal=True, scale=scaling, enable_gqa=True) for row in rows
        ]
        return torch.cat(outputs, 2).transpose(1, 2), None
    output = varlen_attn(
        *(part.squeeze(0).transpose(0, 1).contiguous() for part in (query, key, value)),
        *(cu_seq_lens_q, cu_seq_lens_q, max_length_q, max_length_q),
        scale=scaling,
        window_size=(-1, 0),  # Causal, which the default is not.
        **_GROUPED,
    )
    return output.unsqueeze(0), None


AttentionInterface.register(VARLEN, attend)
