"""An estimate, not a measurement: the time of a step on an H100, from its operations and bytes on a CPU.

Usage: python -m benchmarks.roofline

Matrix products take their FLOPs' time. Every other operation takes the time of reading its inputs and writing
its outputs once: as dispatched if uncompiled, and as Inductor has fused them if compiled. Launches, waits and
the GPU's own choice of fusions are left out, so each MFU is an upper bound.
"""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from torch._inductor.select_algorithm import extern_kernels
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import LlamaForCausalLM

from aios_ray.batching.micro_batches import MicroBatching, micro_batch
from aios_ray.gpus import H100
from aios_ray.job import TrainSettings
from aios_ray.job.train import LoraSettings
from aios_ray.training.compute.attention import BY_ROW
from aios_ray.training.compute.attention_kernels import CPU_FLASH
from aios_ray.training.compute.log_probs import LogProbModel
from aios_ray.training.compute.output_layer import softmax_errors
from aios_ray.training.meter import flop_counter_of
from aios_ray.training.model.lora import add_adapters
from aios_ray.training.objectives import SupervisedObjective
from aios_ray.training.parallel.context import DistributedContext, init_distributed, local_rendezvous
from aios_ray.training.parallel.mesh import Mesh
from aios_ray.training.parallel.parallelize import parallelize
from aios_ray.training.trainer import Trainer
from benchmarks.gpu.weights import llama_config
from benchmarks.gpu.workloads import LLAMA_1B, LLAMA_3B, LLAMA_8B, Llama
from benchmarks.measure import Target, conclude
from tests.training.compute.meta import packed_batch

FLOPS_PER_SECOND, BYTES_PER_SECOND = 700e12, 2.8e12
STEP_TOKENS, ROW_TOKENS, TRAINED_SHARE, VOCABULARY = 65_536, 256, 0.64, LLAMA_1B.vocabulary
CHUNK_LABELS = 4096

CPU = torch.device("cpu")
_FREE = ("mm", "addmm", "bmm", "empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view")


class Work(NamedTuple):
    shape: Llama
    pass_tokens: int
    """As `aios plan` chooses for an H100."""
    lora: bool = False

    def model(self, layers: int, vocabulary: int = 8) -> LlamaForCausalLM:
        shape = replace(self.shape, layers=layers, vocabulary=vocabulary, tied=True)
        config = llama_config(shape, eos_token_id=0)
        model = LlamaForCausalLM._from_config(config, dtype=torch.bfloat16)
        if self.lora:
            add_adapters(model, LoraSettings(), [])
        model.set_attn_implementation(BY_ROW)
        return model.bfloat16().train()


WORKS = {
    "1B": Work(LLAMA_1B, 32_768),
    "3B": Work(LLAMA_3B, 4096),
    "8B, LoRA": Work(LLAMA_8B, 8192, lora=True),
}


class Traffic(TorchDispatchMode):
    """The bytes that uncompiled operations move, but for matrix products."""

    bytes = 0

    def __torch_dispatch__(self, operation: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operation is torch.ops.aten.mm.default:  # No count needs its values, and bf16 is slow on a CPU.
            return args[0].new_zeros(len(args[0]), args[1].shape[1])
        result, name = operation(*args, **kwargs or {}), operation.overloadpacket.__name__
        if name == "_fused_adamw_":  # It writes the weights and both moments back.
            self.bytes += _size(args) + 3 * _size(args[0])
        elif name in ("copy_", "chunk_cat"):
            self.bytes += _size([args, kwargs])
        elif name in ("gather", "scatter_"):
            self.bytes += 3 * _size(args[2])
        elif not operation.is_view and name not in _FREE and operation.namespace != "c10d":
            self.bytes += _size([args, result])
        return result


def _size(tensors: Any) -> int:
    return sum(min(t.nbytes, t.untyped_storage().nbytes()) for t in tree_leaves(tensors) if type(t) in _PLAIN)


_PLAIN = (torch.Tensor, torch.nn.Parameter)


def eager_bytes(action: Callable[[], object]) -> int:
    with Traffic() as traffic:
        action()
    return traffic.bytes


@contextmanager
def fused_bytes() -> Iterator[list[int]]:
    """Collects the bytes of each kernel that Inductor schedules, but for matrix products."""
    found: list[int] = []

    def count(nodes: list[Any]) -> list[Any]:
        for node in nodes:
            kernel = str(getattr(node.node, "python_kernel_name", "")) if node.is_extern() else "fused"
            if kernel == "fused" or "packed_attention" in kernel:
                found.append(node.get_read_write_buffers_sizes())
        return nodes

    with (
        torch._inductor.config.patch(_post_fusion_custom_pass=count, force_disable_caches=True),
        patch.object(extern_kernels, "mm", lambda _left, _right, out: out.zero_()),  # As in `Traffic`.
    ):
        yield found


def layer_pass(work: Work, layers: int, tokens: int, way: str) -> Callable[[], None]:
    model = work.model(layers)
    if way == "fp32 weights":
        for weight in (weight for weight in model.parameters() if weight.requires_grad):
            weight.data = weight.data.float()
    log_probs = LogProbModel(model, CPU, "bf16", 1 << 20)
    log_probs.packed, log_probs.kernel = True, CPU_FLASH
    if way == "compiled":
        log_probs.compiler.turn_on(dynamic=False)
    micro = micro_batch(packed_batch([tokens], tokens), np.arange(1), True)
    return lambda: log_probs(micro).sum().backward()


def layer_bytes(work: Work, way: str) -> float:
    """Return one layer's traffic in a pass of the real length, forward and backward, from short passes."""
    if way == "compiled":
        with fused_bytes() as kernels:
            layer_pass(work, 1, ROW_TOKENS, way)()
        return sum(kernels) * work.pass_tokens / ROW_TOKENS
    short, long = (
        eager_bytes(layer_pass(work, 2, tokens, way)) - eager_bytes(layer_pass(work, 1, tokens, way))
        for tokens in (16, 32)
    )
    return short + (long - short) / 16 * (work.pass_tokens - 16)


def softmax_bytes(compiled: bool) -> float:
    """Return the traffic of the loss for one label."""
    given = torch.zeros(64, VOCABULARY, dtype=torch.bfloat16), torch.zeros(64, dtype=torch.int64)
    if not compiled:
        return eager_bytes(lambda: softmax_errors(*given)) / 64
    with fused_bytes() as kernels:
        torch.compile(softmax_errors)(*given)
    return sum(kernels) / 64


def weight_bytes(group: DistributedContext) -> Callable[[int], float]:
    """Return the traffic for one trained weight in a step of some passes: copies, gradients and AdamW."""
    train, found = TrainSettings(precision="bf16"), []
    parallel = parallelize(
        Work(replace(LLAMA_1B, hidden=1024, mlp=4096, heads=16), 0).model(2), Mesh.of(group, train), train
    )
    parallel.log_probs.packed, parallel.log_probs.kernel = True, CPU_FLASH
    trainer = Trainer(parallel, SupervisedObjective(), MicroBatching(2), train)
    for passes in (2, 3):
        batch = packed_batch([2] * passes, 2, trained_fraction=1)
        found.append(eager_bytes(lambda batch=batch: trainer.step(batch, 1, 0.0)))
    weights = sum(weight.numel() for weight in parallel.weights.values())
    return lambda passes: (found[0] + (found[1] - found[0]) * (passes - 2)) / weights


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        per_weight = weight_bytes(init_distributed(CPU, 60, local_rendezvous(folder, 1, 60), 0, 1))
    per_label, targets = {compiled: softmax_bytes(compiled) for compiled in (False, True)}, []
    batch = packed_batch([ROW_TOKENS] * (STEP_TOKENS // ROW_TOKENS), 4096, TRAINED_SHARE)
    print(
        "| model | path | matrix products | rest of the layers | loss | weights | MFU at best |\n|"
        + " --- |" * 7
    )
    for name, work in WORKS.items():
        with torch.device("meta"):
            model = work.model(work.shape.layers, VOCABULARY)
        flops, passes = flop_counter_of(model).of_rows(batch).sum(), STEP_TOKENS // work.pass_tokens
        trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
        # Each chunk's gradient of the output layer is added to the sum of them in fp32.
        chunks = passes * -(-batch.labels // (passes * CHUNK_LABELS))
        summing = 0 if work.lora else 10 * chunks * VOCABULARY * work.shape.hidden
        totals = {}
        for way in ("fp32 weights", "bf16 copies", "compiled"):
            traffic = [
                layer_bytes(work, way) * work.shape.layers * passes,
                per_label[way == "compiled"] * batch.labels + summing,
                per_weight(passes) * trained,
            ]
            seconds = [flops / FLOPS_PER_SECOND, *(each / BYTES_PER_SECOND for each in traffic)]
            totals[way] = sum(seconds)
            times = " | ".join(f"{1000 * each:,.0f} ms" for each in seconds)
            print(f"| {name} | {way} | {times} | {flops / H100.bf16_flops / totals[way]:.0%} |", flush=True)
        gain = totals["fp32 weights"] / totals["compiled"]
        targets.append(Target(f"{name}: estimated gain over uncompiled fp32 weights", gain, least=1.2))
    conclude(targets)


if __name__ == "__main__":
    main()
