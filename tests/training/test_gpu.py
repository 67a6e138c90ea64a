"""What only a GPU can show. `pytest -m gpu tests/training` needs neither Ray nor a network."""

from functools import partial

import pytest
import torch
from aios_ray.training.attention import attend, row_arguments

from aios_ray.errors import AiosError
from aios_ray.runs.assignment import Interruption
from aios_ray.runs.history import read_history
from aios_ray.runs.run import Run
from aios_ray.storage import open_storage
from aios_ray.training.meter import peak_flops
from tests.support import aios_json
from tests.training.crew import Crew, exhaust_memory, stop_after
from tests.training.reference import assert_follows, curve, plain_loop

GPUS = min(torch.cuda.device_count(), 2)

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not GPUS, reason="it needs a GPU, and `-m gpu`")]


@pytest.fixture(scope="module")
def gpus(own_folders):
    crew = Crew(GPUS, "cuda")
    yield crew
    crew.close()


@pytest.mark.parametrize("window", [None, 24])
def test_variable_length_attention_matches_row_by_row(window):
    torch.manual_seed(0)
    lengths = torch.tensor([70, 1, 130, 25])
    inputs = [torch.randn(1, heads, 226, 64, device="cuda", requires_grad=True) for heads in (8, 2, 2)]
    results = []
    for in_bf16 in (True, False):
        with torch.autocast("cuda", torch.bfloat16, enabled=in_bf16):
            arguments = row_arguments(lengths, inputs[0].device)
            output, _ = attend(torch.nn.Identity(), *inputs, None, sliding_window=window, **arguments)
        results.append([output.float(), *torch.autograd.grad(output.float().square().sum(), inputs)])
    for found, expected in zip(*results, strict=True):
        assert (found - expected).norm() / expected.norm() < 0.02


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_fp32_follows_a_plain_loop_through_a_resume(gpus, job, strategy):
    made = job(workers=GPUS, strategy=strategy, precision="fp32")
    with pytest.raises(Interruption):
        gpus.train(made, partial(stop_after, 5))
    trained = gpus.train(made)
    assert_follows(trained, plain_loop(made, trained.dataset_key, trained.steps), 2e-4)


@pytest.mark.parametrize(
    "settings",
    [{}, {"strategy": "fsdp"}, {"compile": True}, {"compile": True, "activation_checkpointing": True}],
)
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_moe"])
def test_bf16_keeps_close(gpus, job, family, settings):
    made = job(family=family, workers=GPUS, **settings)
    trained = gpus.train(made)
    assert curve(trained.run) == pytest.approx(
        plain_loop(made, trained.dataset_key, trained.steps)[0], rel=0.02
    )
    assert read_history(trained.run).attempts[0].notes == []
    assert min(curve(trained.run, "peak_memory_bytes")) > 0
    if peak_flops(torch.cuda.get_device_name()):
        assert all(0 <= mfu < 1 for mfu in curve(trained.run, "mfu"))


def test_the_command_finds_the_gpus(job):
    made = job(workers=GPUS, precision="fp32")
    settings = [f"name={made.name}", f"model.name_or_path={made.model.name_or_path}", "train.precision=fp32"]
    result = aios_json("train", job.path, *settings, f"train.workers={GPUS}")
    run = Run(open_storage(made.storage), made.name)
    assert [(attempt.device, attempt.workers) for attempt in read_history(run).attempts] == [("GPU", GPUS)]
    assert curve(run) == pytest.approx(plain_loop(made, result["dataset_key"], result["steps"])[0], rel=2e-4)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_lora_learns(gpus, job, strategy):
    result = gpus.train(job("model.lora.rank=4", workers=GPUS, strategy=strategy)).as_json()
    assert result["eval_loss"] < result["initial_eval_loss"]


def test_out_of_memory_is_explained(gpus, job):
    with pytest.raises(AiosError, match="ran out of memory"):
        gpus.train(job(), exhaust_memory)
