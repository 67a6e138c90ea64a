"""Whether short rows give the same with chunked logits, with attention by row, and packed into one line."""

from collections.abc import Iterator

import numpy as np

from aios_ray.batching.micro_batches import MicroBatch, micro_batch
from aios_ray.training.compute.attention import BY_ROW, AttentionCall, observing
from aios_ray.training.fast_paths.kernels import choose_kernel
from aios_ray.training.fast_paths.trials import Trial, differs, random_rows, run_trial
from aios_ray.training.parallel.parallelize import ParallelModel

_LENGTHS = (7, 9, 9)


def try_packing(parallel: ParallelModel, longest_row: int) -> Iterator[str]:
    """Turn on chunked logits, attention by row and packing where they are right. Yield why, where not."""
    model, dist_context = parallel.log_probs, parallel.mesh.dist_context
    batch = random_rows(model, _LENGTHS)
    batch.loss_mask[: _LENGTHS[0]] = False
    apart, packed = micro_batch(batch, np.array([1, 2]), False), micro_batch(batch, np.arange(3), True)

    reference = run_trial(parallel, apart)
    model.chunked_loss = True
    # In bf16, each way may round a logit to the next number.
    tolerance = 1e-5 if model.precision == "fp32" else 2e-3
    model.chunked_loss = not dist_context.any(
        differs(run_trial(parallel, apart).log_probs, reference.log_probs, tolerance)
    )
    if not model.chunked_loss:
        yield "This model shapes its logits in its own way, so they are not chunked."

    model.packed, stock = True, model.config._attn_implementation
    calls = _calls_by_row(parallel, packed, longest_row)
    if not dist_context.any(not calls):
        messages = list(choose_kernel(parallel, calls, longest_row))
        if _isolates(parallel, packed, reference):
            yield from messages
            return
    if model.attends_by_row:
        model.model.set_attn_implementation(stock)
    model.packed = _isolates(parallel, packed, reference)
    if model.packed:
        yield f"This model needs its own attention ({stock}), which is slower on long sequences."
    else:
        yield (
            f"{model.config.model_type} lets packed rows see each other, so it is trained unpacked: "
            "each step has the same rows, computed apart."
        )


def _calls_by_row(parallel: ParallelModel, packed: MicroBatch, longest_row: int) -> list[AttentionCall]:
    """Switch to attention by row, and return its calls in training. There are none if the model needs a mask.

    Without one, only a window that the model passes on is kept.
    """
    model, config = parallel.log_probs, parallel.log_probs.config
    chunk = getattr(config, "attention_chunk_size", None)
    if not (model.model.is_backend_compatible() and model.model._supports_sdpa):
        return []
    if chunk and chunk < longest_row:
        return []
    model.model.set_attn_implementation(BY_ROW)
    calls: list[AttentionCall] = []
    with observing(calls.append):
        model.train()
        run_trial(parallel, packed)
        model.eval()
    window = getattr(config, "sliding_window", None)
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    if window and slides and window < longest_row and window not in [call.window for call in calls]:
        return []
    return calls if all(call.supported for call in calls) else []


def _isolates(parallel: ParallelModel, packed: MicroBatch, reference: Trial) -> bool:
    """Return whether the last rows give the same as alone, and do not depend at all on the first.

    Rounding can hide a small leak from the comparison, but the gradient across a boundary is exactly zero.
    """
    found = run_trial(parallel, packed, backward=True)
    return not parallel.mesh.dist_context.any(
        found.leak or found.differs_from(reference, parallel.log_probs.precision)
    )
