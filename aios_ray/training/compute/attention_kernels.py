"""Causal attention within the rows of a packed line, as one operator over torch's fused kernels.

The compiler sees only the operator, whose shapes are the same for every line of one length. Which kernel gets
which rows is decided inside it, from lengths that stay on the CPU, so that it costs neither a recompilation
nor a wait for the device. An operator needs forward and backward kernels apart, which only `aten` offers.

Queries, keys and values are `[tokens, heads, size]` here, and a log-sum-exp is `[heads, tokens]`.
"""

from dataclasses import dataclass
from itertools import accumulate, pairwise, takewhile
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

CPU_FLASH = "cpu_flash"
VARLEN = "varlen"
VARLEN_AND_CUDNN = "varlen+cudnn"
"""cuDNN for the long rows at the start of a line, and the variable-length kernel for the rest."""

LONG_ROW = 4096

aten = torch.ops.aten


def window_mask(length: int, window: int | None, device: torch.device) -> Tensor | None:
    """Return which keys each query sees, or None if all up to its own. A window counts the query."""
    if not window or length <= window:
        return None
    return torch.ones(length, length, dtype=torch.bool, device=device).tril().triu(1 - window)


@dataclass(frozen=True)
class _Varlen:
    """FlashAttention over many rows in one call."""

    bounds: Tensor
    longest: int
    scale: float | None
    window: int

    def forward(self, *qkv: Tensor) -> tuple[Tensor, ...]:
        return aten._flash_attention_forward(*qkv, *self._rows(), False, **self._options())[:2]

    def backward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        *others, lse = tensors
        no_random_state = lse.new_zeros(2, dtype=torch.uint64), lse.new_empty(0)
        return aten._flash_attention_backward(
            *others, lse.contiguous(), *self._rows(), *no_random_state, **self._options()
        )

    def _rows(self) -> tuple[Any, ...]:
        dropout, is_causal = 0.0, not self.window
        return self.bounds, self.bounds, self.longest, self.longest, dropout, is_causal

    def _options(self) -> dict[str, Any]:
        return {"scale": self.scale, "window_size_left": self.window - 1, "window_size_right": 0}


@dataclass(frozen=True)
class _Cudnn:
    """cuDNN on one row. It plans anew for each length, so the row is padded to one of eight in each octave.

    No token sees the padding behind it, and the padding's own output gets a gradient of zero.
    """

    length: int
    scale: float | None

    def forward(self, *qkv: Tensor) -> tuple[Tensor, ...]:
        output, lse, *_ = aten._scaled_dot_product_cudnn_attention(
            *map(self._padded, qkv), None, True, is_causal=True, scale=self.scale
        )
        return _as_tokens(output)[: self.length], lse.reshape(lse.shape[1], -1)[:, : self.length]

    def backward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        *others, lse = tensors
        size, unused_seed = self.length + self._padding, lse.new_zeros((), dtype=torch.int64)
        gradients = aten._scaled_dot_product_cudnn_attention_backward(
            *map(self._padded, others),
            pad(lse, (0, self._padding)).contiguous()[None, ..., None],
            *(unused_seed, unused_seed, None, None, None, size, size, 0.0, True),
            scale=self.scale,
        )
        return tuple(_as_tokens(gradient)[: self.length] for gradient in gradients)

    @property
    def _padding(self) -> int:
        return -self.length % (1 << max(self.length.bit_length() - 4, 0))

    def _padded(self, tensor: Tensor) -> Tensor:
        return _as_batch(pad(tensor, (0, 0, 0, 0, 0, self._padding)))


@dataclass(frozen=True)
class _CpuFlash:
    """torch's CPU kernel on one row."""

    scale: float | None
    window: int

    def forward(self, *qkv: Tensor) -> tuple[Tensor, ...]:
        output, lse = aten._scaled_dot_product_flash_attention_for_cpu(
            *map(_as_batch, qkv), **self._options(qkv[0])
        )
        return _as_tokens(output), lse[0]

    def backward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        *others, lse = tensors
        gradients = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *map(_as_batch, others), lse[None], **self._options(others[0])
        )
        return tuple(map(_as_tokens, gradients))

    def _options(self, like: Tensor) -> dict[str, Any]:
        seen = window_mask(len(like), self.window, like.device)
        mask = None if seen is None else like.new_zeros(seen.shape).masked_fill_(~seen, -torch.inf)
        return {"dropout_p": 0.0, "is_causal": mask is None, "attn_mask": mask, "scale": self.scale}


def _as_batch(tensor: Tensor) -> Tensor:
    return tensor.transpose(0, 1)[None]


def _as_tokens(tensor: Tensor) -> Tensor:
    return tensor[0].transpose(0, 1)


def _divide(
    lengths: Tensor, bounds: Tensor, kernel: str, scale: float | None, window: int
) -> list[tuple[slice, _Varlen | _Cudnn | _CpuFlash]]:
    """Return the spans of a line, each with the kernel that computes it."""
    padded = lengths.numpy()
    rows: list[int] = padded[padded > 0].tolist()
    starts = [0, *accumulate(rows)]
    spans = [slice(*edges) for edges in pairwise(starts)]
    if kernel == CPU_FLASH:
        return [(span, _CpuFlash(scale, window)) for span in spans]
    uses_cudnn = kernel == VARLEN_AND_CUDNN and not window
    long_rows = list(takewhile(lambda length: uses_cudnn and length >= LONG_ROW, rows))
    parts: list[tuple[slice, _Varlen | _Cudnn | _CpuFlash]] = [
        (span, _Cudnn(length, scale)) for span, length in zip(spans, long_rows, strict=False)
    ]
    if rest := rows[len(long_rows) :]:
        start, bounds = starts[len(long_rows)], bounds[len(long_rows) : len(starts)]
        varlen = _Varlen(bounds - start if start else bounds, max(rest), scale, window)
        parts.append((slice(start, None), varlen))
    return parts


def _joined(parts: tuple[Tensor, ...], dim: int = 0) -> Tensor:
    return (parts[0] if len(parts) == 1 else torch.cat(parts, dim)).contiguous()


@torch.library.custom_op("aios::packed_attention", mutates_args=())
def packed_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    lengths: Tensor,
    bounds: Tensor,
    kernel: str,
    scale: float | None,
    window: int,
) -> tuple[Tensor, Tensor]:
    """Return the output and its log-sum-exp. `lengths` is on the CPU, and may end in 0s; 0 is no window."""
    parts = _divide(lengths, bounds, kernel, scale, window)
    results = (part.forward(query[span], key[span], value[span]) for span, part in parts)
    outputs, lses = zip(*results, strict=True)
    return _joined(outputs), _joined(lses, 1)


@torch.library.custom_op("aios::packed_attention_backward", mutates_args=())
def _packed_attention_backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    lse: Tensor,
    lengths: Tensor,
    bounds: Tensor,
    kernel: str,
    scale: float | None,
    window: int,
) -> tuple[Tensor, Tensor, Tensor]:
    results = (
        part.backward(gradient[span], query[span], key[span], value[span], output[span], lse[:, span])
        for span, part in _divide(lengths, bounds, kernel, scale, window)
    )
    of_query, of_key, of_value = map(_joined, zip(*results, strict=True))
    return of_query, of_key, of_value


@packed_attention.register_fake
def _forward_shapes(query: Tensor, *_others: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty(query.shape[1], query.shape[0], dtype=torch.float32)


@_packed_attention_backward.register_fake
def _backward_shapes(_gradient: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(tensor.shape) for tensor in inputs[:3])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    query, key, value, lengths, bounds, *ctx.options = inputs
    ctx.save_for_backward(query, key, value, *output, lengths, bounds)


def _differentiate(ctx: Any, gradient: Tensor, _of_lse: Tensor) -> tuple[Tensor | None, ...]:
    gradients = _packed_attention_backward(gradient.contiguous(), *ctx.saved_tensors, *ctx.options)
    return *gradients, None, None, None, None, None


packed_attention.register_autograd(_differentiate, setup_context=_save)
