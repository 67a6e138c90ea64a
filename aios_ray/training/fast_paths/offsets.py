"""Whether a row gives the same wherever it lies in a line, and whatever shares its micro-batch.

Llama 4's attention temperature follows the offset in the line, and Phi-3's rotary frequencies follow the
longest row present. Such effects are a few percent, and the rounding of a whole model in bf16 would hide
them. So a short row runs alone, and the input of every module is recorded. Then copies of the row fill a line
of the real length. At each module, every copy's input is compared with the record and replaced by it, so that
what differs is the effect of one module, and never rounding that has added up.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from aios_ray.batching.batch import Batch
from aios_ray.batching.micro_batches import MicroBatch, micro_batch
from aios_ray.batching.packing import split_lengths
from aios_ray.training.compute.attention import observing
from aios_ray.training.compute.log_probs import LogProbModel
from aios_ray.training.fast_paths.trials import random_rows
from aios_ray.training.parallel.parallelize import ParallelModel

_ROW = 13
"""The row's length: a prime, so that a boundary at a round offset cuts through a copy."""
_TOLERANCE = {"fp32": 1e-4, "bf16": 0.02}
_OUTLIERS = 2
"""The number of tokens of a copy that may differ, since rounding can tip a router between two experts."""

Visit = Callable[[object, Tensor], Tensor]


class OffsetCheck:
    def __init__(self, parallel: ParallelModel, longest_row: int) -> None:
        self._model, self._dist_context = parallel.log_probs, parallel.mesh.dist_context
        self._longest_row, self._length = longest_row, min(_ROW, longest_row)
        self._row = random_rows(self._model, [self._length]).tokens
        self._records: dict[object, list[Tensor]] = defaultdict(list)
        self._run(self._copies(self._length), self._record)

    def depends_on_longer_rows(self) -> bool:
        """Return whether a row changes when its micro-batch also holds the longest row's last position."""
        line = self._copies(self._length + 1)
        line.position_ids[0, -1] = self._longest_row - 1
        was_packed, self._model.packed = self._model.packed, True
        try:
            return self._first_change(line) is not None
        finally:
            self._model.packed = was_packed

    def longest_safe_line(self, tokens: int) -> int:
        """Return `tokens`, or else the offset in a line that long from which a row is changed."""
        offset = self._first_change(self._copies(tokens)) if tokens > self._length else None
        return tokens if offset is None else offset

    def _copies(self, tokens: int) -> MicroBatch:
        lengths = split_lengths(tokens, self._length)
        batch = Batch.empty(lengths, np.array([0, len(lengths)]))
        batch = replace(batch, tokens=np.resize(self._row, tokens))
        return micro_batch(batch, np.arange(len(lengths)), True)

    def _record(self, site: object, tensor: Tensor) -> Tensor:
        self._records[site].append(tensor.clone())
        return tensor

    def _first_change(self, line: MicroBatch) -> int | None:
        """Return the offset of the first token that differs, in the first copy that is changed."""
        tokens, length = line.input_ids.size, self._length
        compared = length if tokens == length + 1 else tokens
        pending = {site: iter(records) for site, records in self._records.items()}
        changed = torch.zeros(-(-compared // length), length, dtype=torch.bool, device=self._model.device)

        replaced = torch.empty(0)

        def compare(site: object, tensor: Tensor) -> Tensor:
            nonlocal replaced
            record = next(pending.get(site, iter(())), None)
            if record is None or record.shape[2:] != tensor.shape[2:] or tensor is replaced:
                return tensor
            replaced = _repeated(record, tokens)
            error = (tensor - replaced).flatten(2).norm(dim=2)
            allowed = _TOLERANCE[self._model.precision] * _repeated(record.flatten(2).norm(dim=2), tokens)
            changed.view(-1)[:compared] |= (error > allowed)[0, :compared]
            return replaced

        self._run(line, compare)
        counted = (changed & (changed.sum(1, keepdim=True) > min(_OUTLIERS, length - 1))).flatten().nonzero()
        first = int(self._dist_context.all_gather([int(counted[0]) if len(counted) else tokens]).min())
        return first if first < tokens else None

    @torch.no_grad()
    def _run(self, line: MicroBatch, visit: Visit) -> None:
        with _visiting(self._model, line.input_ids.size, self._length, visit):
            self._model(line)


@contextmanager
def _visiting(model: LogProbModel, tokens: int, period: int, visit: Visit) -> Iterator[None]:
    """Pass each `[1, tokens, size]` input of the layers' modules through `visit`, and show it queries too.

    What `visit` gives repeats after `period` tokens. So a linear layer, which knows nothing of offsets and is
    nearly all of the work, computes only the first of them.
    """
    shortened: set[nn.Module] = set()

    def is_states(value: Any) -> bool:
        return isinstance(value, Tensor) and value.is_floating_point() and value.shape[:-1] == (1, tokens)

    def before(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        def seen(place: int | str, value: Any) -> Any:
            return visit((module, place), value) if is_states(value) else value

        args = tuple(map(seen, range(len(args)), args))
        if type(module) is nn.Linear and args and is_states(args[0]):
            shortened.add(module)
            args = (args[0][:, :period],)
        return args, {name: seen(name, value) for name, value in kwargs.items()}

    def after(module: nn.Module, _args: Any, output: Any) -> Any:
        if module not in shortened:
            return output
        shortened.remove(module)
        return _repeated(output, tokens)

    def at_attention(query: Tensor, key: Tensor) -> None:
        for site, tensor in [("query", query), ("key", key)]:
            if tensor.shape[2] == tokens:
                visit(site, tensor.transpose(1, 2))

    by_row = observing(lambda call: at_attention(call.query, call.key))
    with by_row if model.attends_by_row else _ObservingSdpa(at_attention), ExitStack() as hooks:
        for module in (module for forward in model.layers for module in forward.layer.modules()):
            hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(after))
        yield


class _ObservingSdpa(TorchFunctionMode):
    """Shows the queries and keys of a model's own attention."""

    def __init__(self, observer: Callable[[Tensor, Tensor], None]) -> None:
        super().__init__()
        self._observer = observer

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is scaled_dot_product_attention and len(args) > 1 and args[0].ndim == 4:
            self._observer(*args[:2])
        return function(*args, **kwargs or {})


def _repeated(tensor: Tensor, tokens: int) -> Tensor:
    """Return `[1, some tokens, ...]` over and over, up to `tokens`."""
    return tensor.repeat(1, -(-tokens // tensor.shape[1]), *[1] * (tensor.ndim - 2))[:, :tokens]
