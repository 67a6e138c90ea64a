"""The same curves and weights as a plain loop, however the work is divided."""

import shutil
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from aios_ray import open_dataset
from aios_ray.runs.history import read_history
from aios_ray.runs.metrics import read_metrics
from tests.training.crew import before_step, set_constants, trace_only
from tests.training.reference import assert_follows, curve, held_out_losses, load, plain_loop

SMALL_CHUNKS = partial(set_constants, {"aios_ray.runs.memory.estimate._CPU_LOGITS_PER_CHUNK": 384 * 7})

ROUTED = """
import torch
from transformers import LlamaConfig, LlamaForCausalLM

class Config(LlamaConfig):
    model_type = "routed"

def route(mlp, inputs, output):
    chosen = (inputs[0][..., :8] > 0).long().mul(2 ** torch.arange(8)).sum(-1) % 200
    return output + sum((chosen == n)[..., None] * mlp.experts[n].bias for n in chosen.unique().tolist())

class Model(LlamaForCausalLM):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        for layer in self.model.layers:
            layer.mlp.experts = torch.nn.ModuleList(
                torch.nn.ParameterDict({"bias": torch.zeros(32)}) for _ in range(200)
            )
            layer.mlp.register_forward_hook(route)
"""


@pytest.fixture(scope="module")
def expected(job, straight):
    return plain_loop(job(), straight.dataset_key, straight.steps)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize(("workers", "micro"), [(1, 1), (1, 5), (2, 2), (3, 1)])
def test_any_workers_follow_a_plain_loop(crew, job, expected, strategy, workers, micro):
    made = job(workers=workers, strategy=strategy, micro_batch_sequences=micro)
    trained = crew.train(made)
    assert_follows(trained, expected)
    last = read_metrics(trained.run)[-1]
    wanted = held_out_losses(expected[2], made, trained.dataset_key)
    assert {**last["eval_loss_by_source"], "all": last["eval_loss"]} == pytest.approx(wanted, rel=1e-5)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_saving_memory_changes_nothing(crew, job, expected, strategy):
    made = job(workers=2, strategy=strategy, activation_checkpointing=True)
    assert_follows(crew.train(made, SMALL_CHUNKS), expected)


@contextmanager
def two_by_two(group):
    from aios_ray.training.parallel.mesh import Mesh

    with mock.patch.object(Mesh, "of", return_value=Mesh(group, timedelta(seconds=120), 2, 2)):
        yield


def test_a_mesh_of_replicas_and_shards_follows_a_plain_loop(crew, job, expected):
    assert_follows(crew.train(job(workers=4, strategy="fsdp"), two_by_two), expected)


@contextmanager
def counting_exchanges(group):
    """A step of three passes exchanges each unit's gradients once, as soon as they are there."""
    import torch.distributed as dist

    from aios_ray.training.parallel.context import DistributedContext

    events, reduce, table = [], dist.all_reduce, DistributedContext.table

    def watch(trainer, step):
        if step == 1:
            first_layer = trainer.model.log_probs.layers[0].layer
            first_layer.mlp.register_full_backward_hook(lambda *_: events.append("backward"))
        events.append("step")

    with (
        mock.patch.object(dist, "all_reduce", lambda *a, **k: (events.append("reduce"), reduce(*a, **k))[1]),
        mock.patch.object(DistributedContext, "table", lambda *a: (events.append("wait"), table(*a))[1]),
        before_step(watch),
    ):
        yield
    step = " ".join(events).split("step")[1].split()
    assert step == ["backward", "backward", "reduce", "backward", "reduce", "reduce", "wait"]


def test_replicas_exchange_gradients_once_and_during_the_backward_pass(crew, job):
    assert crew.train(job(workers=2, precision="bf16", max_steps=2), counting_exchanges).steps == 2


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_experts_that_only_some_workers_use(crew, job, model, tmp_path, strategy):
    """Each expert is a module of its own here, and gets a gradient only where a token reaches it."""
    folder = shutil.copytree(model(), tmp_path / "model")
    (folder / "routed.py").write_text(ROUTED)
    own = '"routed", "auto_map": {"AutoConfig": "routed.Config", "AutoModelForCausalLM": "routed.Model"}'
    (folder / "config.json").write_text((folder / "config.json").read_text().replace('"llama"', own))
    weights = load_file(folder / "model.safetensors")
    weights |= {f"model.layers.{n}.mlp.experts.{e}.bias": torch.zeros(32) for n in (0, 1) for e in range(200)}
    save_file({name: weight.clone() for name, weight in weights.items()}, folder / "model.safetensors")
    settings = [
        f"model.name_or_path={folder}",
        f"tokenizer.name_or_path={model()}",
        "model.trust_remote_code=true",
    ]
    alone, spread = (crew.train(job(*settings, workers=n, strategy=strategy, max_steps=3)) for n in (1, 3))
    for name in ("loss", "grad_norm"):
        assert curve(spread.run, name) == pytest.approx(curve(alone.run, name), rel=1e-4)


@pytest.mark.parametrize("saving", [{}, {"strategy": "fsdp", "activation_checkpointing": True}])
def test_compiling_changes_nothing(crew, job, expected, saving):
    made = job(compile=True, **saving)
    assert_follows(crew.train(made, trace_only), expected)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize(
    "family", ["qwen2", "qwen3", "olmo2", "gemma2", "gemma3_text", "gemma3", "gpt2", "qwen3_moe", "granite"]
)
def test_every_family_follows_a_plain_loop(crew, job, family, strategy):
    made = job(family=family, workers=2, strategy=strategy, max_steps=3)
    trained = crew.train(made, SMALL_CHUNKS)
    assert_follows(trained, plain_loop(made, trained.dataset_key, 3))
    # Gemma 2 caps its attention scores, which only its own attention does.
    notes = read_history(trained.run).attempts[0].notes
    assert ["its own attention (eager)" in note for note in notes] == [True] * (family == "gemma2")


@pytest.mark.parametrize(("family", "strategy"), [("bloom", "ddp"), ("lfm2", "fsdp")])
def test_a_model_that_leaks_is_trained_unpacked(crew, job, family, strategy, capsys):
    made = job(family=family, workers=2, strategy=strategy, max_steps=3)
    trained = crew.train(made)
    assert_follows(trained, plain_loop(made, trained.dataset_key, 3))
    assert f"{family} lets packed rows see each other, so it is trained unpacked" in capsys.readouterr().err


def test_logits_of_an_unknown_shape_are_left_to_the_model(crew, job, model):
    made = job(f"model.name_or_path={model(logit_scale=3.0)}", max_steps=2)  # Llama ignores this key.
    trained = crew.train(made)
    assert_follows(trained, plain_loop(made, trained.dataset_key, 2))
    assert "not chunked" in read_history(trained.run).attempts[0].notes[0]


def test_without_packing_a_sequence_is_a_row(crew, job):
    made = job(packing=False, workers=2, micro_batch_sequences=2, max_steps=3)
    trained = crew.train(made)
    assert curve(trained.run, "rows") == [5, 5, 5]
    assert_follows(trained, plain_loop(made, trained.dataset_key, 3))


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_bf16_keeps_close_and_keeps_fp32_weights(crew, job, expected, strategy):
    trained = crew.train(job(workers=2, strategy=strategy, precision="bf16", export_dtype="fp32"))
    assert curve(trained.run) == pytest.approx(expected[0], rel=0.01)
    assert curve(trained.run) != pytest.approx(expected[0], rel=1e-5)
    weight = load(trained.run.url("model")).lm_head.weight
    assert (weight.bfloat16().float() != weight).float().mean() > 0.9


def test_an_epoch_trains_each_token_once(job, straight):
    dataset, metrics = open_dataset(straight.dataset_key, job().storage), read_metrics(straight.run)
    assert [entry["step"] for entry in metrics] == list(range(1, 9))
    for epoch in (1, 2):
        steps = [entry for entry in metrics if entry["epoch"] == epoch]
        assert sum(entry["rows"] for entry in steps) == len(dataset)
        assert sum(entry["tokens"] for entry in steps) == dataset.tokens
        assert sum(entry["trained_tokens"] for entry in steps) == dataset.trained_tokens


def test_each_step_is_measured(crew, job, model):
    made = job(eval_every_steps=3)
    trained = crew.train(made)
    metrics = read_metrics(trained.run)
    for entry in metrics:
        assert entry["tokens_per_second"] == pytest.approx(entry["tokens"] / entry["seconds"], rel=0.01)
        assert 0 <= entry["data_wait_seconds"] < entry["seconds"]
        assert entry["peak_memory_bytes"] > 1 << 20
        assert "mfu" not in entry
    assert [entry["learning_rate"] for entry in metrics] == pytest.approx(
        [0.01, *(n / 700 for n in range(7, 0, -1))]
    )
    assert [entry["step"] for entry in metrics if "eval_loss" in entry] == [3, 6, 8]
    before = held_out_losses(load(model()), made, trained.dataset_key)["all"]
    assert metrics[0]["initial_eval_loss"] == pytest.approx(before, rel=1e-5)
    assert metrics[-1]["eval_loss"] < before - 1
