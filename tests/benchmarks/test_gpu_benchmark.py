"""The GPU benchmark's logic, which only a GPU would otherwise reach: traces, verdicts and TRL's search."""

import gzip
import json

import pytest

from benchmarks.gpu import table, trace
from benchmarks.gpu.commands import CommandFailed
from benchmarks.gpu.results import Result, Step
from benchmarks.gpu.trl_side import TrlJob, Tuning
from benchmarks.gpu.workloads import AIOS, BEST, STEPS, WORKLOADS

H100_BYTES = 81_559 << 20


@pytest.mark.parametrize(
    ("kernel", "kind"),
    [
        ("nvjet_tst_256x128_64x4_1x2_h_bz_coopA_TNT", trace.MATRIX),
        ("sm90_xmma_gemm_bf16bf16_bf16f32_f32_tn_n_tilesize128x128x64", trace.MATRIX),
        (
            "void pytorch_flash::flash_fwd_kernel<Flash_fwd_kernel_traits<64, cutlass::bfloat16_t>>",
            trace.ATTENTION,
        ),
        ("cudnn_generated_fort_native_sdpa_sm90_flash_bprop_wgmma_f16", trace.ATTENTION),
        ("void at::native::multi_tensor_apply_kernel<FusedAdamMathFunctor<float, 4>>", trace.OPTIMIZER),
        ("ncclDevKernel_AllGather_RING_LL", trace.COMMUNICATION),
        ("triton_poi_fused__varlen_attn_add_mm_3", trace.OTHER),
        ("Memcpy HtoD (Pinned -> Device)", trace.OTHER),
    ],
)
def test_a_kernel_s_name_gives_its_kind(kernel, kind):
    assert trace.kind_of(kernel) == kind


def profile_of(tmp_path, *events):
    keys = ("cat", "name", "ts", "dur")
    content = {"traceEvents": [{"ph": "M"}, *(dict(zip(keys, event, strict=True)) for event in events)]}
    (tmp_path / "trace").write_bytes(gzip.compress(json.dumps(content).encode()))
    return trace.read_profile(tmp_path / "trace")


def test_each_instant_of_a_trace_counts_once(tmp_path):
    profile = profile_of(
        tmp_path,
        ("cpu_op", "aten::mm", 0, 500),
        ("kernel", "gemm", 100, 40),
        ("kernel", "nccl", 120, 30),
        ("gpu_memcpy", "Memcpy", 170, 30),
    )
    busy = {trace.MATRIX: 0.4, trace.COMMUNICATION: 0.1, trace.IDLE: 0.2, trace.OTHER: 0.3}
    assert profile.shares == pytest.approx(dict.fromkeys(trace.KINDS, 0) | busy)
    assert profile.largest_other == pytest.approx({"Memcpy": 0.3})


def test_a_gpu_s_trace_without_kernels_is_not_taken_for_a_cpu_s(tmp_path):
    with pytest.raises(ValueError, match="no kernel"):
        profile_of(tmp_path, ("cpu_op", "aten::mm", 0, 5), ("cuda_runtime", "cudaLaunchKernel", 1, 1))


def result(seconds=1.0, loss=12.0, mfu=0.6):
    return Result(
        steps=[Step(65_000, 40_000, seconds, loss, 5.0, 100, mfu)] * STEPS, estimated_memory_bytes=110
    )


@pytest.mark.parametrize(
    ("sides", "at_full_size", "when_tiny"),
    [
        ({AIOS: result(), BEST: result()}, True, True),
        ({BEST: result()}, True, True),
        ({AIOS: result(mfu=0.4)}, False, True),
        ({AIOS: result(mfu=None)}, False, True),
        ({AIOS: result(), BEST: result(loss=12.02)}, False, False),
        ({AIOS: result(), BEST: Result(failure="out of memory")}, False, False),
    ],
)
def test_what_fails_the_benchmark(sides, at_full_size, when_tiny):
    verdicts = [table.passed(WORKLOADS, {"3b": sides}, tiny) for tiny in (False, True)]
    assert verdicts == [at_full_size, when_tiny]


class SimulatedTrl:
    """In place of `Commands`. `outcome` gives a trial's seconds a step, or the error that it ends with."""

    def __init__(self, outcome):
        self.outcome, self.tried = outcome, []

    def python(self, _flag, _module, trial_file, metrics_file, env):
        trial = json.loads(trial_file.read_text())
        config = trial["config"]
        every = (
            config["activation_checkpointing"] and config["activation_checkpointing_kwargs"]["every_n_layers"]
        )
        self.tried.append(
            Tuning(
                config["per_device_train_batch_size"],
                every or None,
                config["use_liger_kernel"],
                trial["output_layer"],
            )
        )
        if isinstance(outcome := self.outcome(self.tried[-1]), str):
            raise CommandFailed(outcome)
        step = dict.fromkeys(Step.__struct_fields__, 1) | {"seconds": outcome}
        metrics_file.write_text(f"{json.dumps(step)}\n" * STEPS)


def searched(tmp_path, workload, outcome):
    found, trl = Result(), SimulatedTrl(outcome)
    TrlJob(WORKLOADS[workload], tmp_path, tmp_path, [], H100_BYTES, trl).measure_best(found)
    return found, trl.tried


def test_the_search_keeps_the_fastest_that_fits(tmp_path):
    def outcome(tuning):
        seconds = {8: "CUDA out of memory", 4: 2.0, 2: 3.0}[tuning.micro_batch_sequences]
        return 1.5 if tuning.output_layer == "liger" else seconds

    found, tried = searched(tmp_path, "1b", outcome)
    assert [tuning.micro_batch_sequences for tuning in tried] == [8, 4, 2, 4]
    assert (Tuning(**found.path), found.steps[0].seconds) == (Tuning(4, None, True, "liger"), 1.5)
    assert not found.failure


def test_the_search_recomputes_no_more_than_it_must(tmp_path):
    def outcome(tuning):
        return 1.0 if tuning.recompute_every_n_layers in (1, 2) else "CUDA out of memory"

    assert Tuning(**searched(tmp_path, "1b-long", outcome)[0].path) == Tuning(1, 2, True)


def test_a_peer_without_liger_is_measured_but_fails_the_benchmark(tmp_path):
    found, _ = searched(tmp_path, "8b-lora", lambda tuning: "ImportError" if tuning.liger_layers else 1.0)
    assert found.tokens_per_second and "Liger" in found.failure
