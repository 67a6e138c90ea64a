import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from aios_ray.errors import UsageError
from aios_ray.job import load_job
from aios_ray.runs.base_model import Origin, shape_of
from aios_ray.runs.memory import H100_BYTES, check_fit, fewest_workers, memory_per_gpu

LLAMA = {"model_type": "llama", "vocab_size": 128256, "num_key_value_heads": 8, "tie_word_embeddings": False}
EIGHT = {
    **LLAMA,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}
SEVENTY = {
    **EIGHT,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
}


def shape(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return shape_of(Origin(str(folder), "main", None, None))


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral", "qwen3_moe", "gemma2", "olmo2"])
def test_parameters_are_estimated_from_the_config(tmp_path, family):
    config = AutoConfig.for_model(family)
    with torch.device("meta"):
        counted = AutoModelForCausalLM.from_config(config).num_parameters()
    assert shape(tmp_path, config.to_dict()).parameters == pytest.approx(counted, rel=0.03)


def test_8b_does_not_fit_under_ddp_and_the_message_says_what_does(job_file, tmp_path, capsys):
    eight = shape(tmp_path, EIGHT)
    with pytest.raises(
        UsageError, match=r"8\.0B.*128\.5 GB.*train\.strategy=fsdp with train\.workers=\d.*lora"
    ):
        check_fit(eight, load_job(job_file, ["train.workers=8"]), 4096, H100_BYTES)
    for overrides in (["train.strategy=fsdp", "train.workers=8"], ["model.lora.rank=16"]):
        check_fit(eight, load_job(job_file, overrides), 4096, H100_BYTES)
    assert capsys.readouterr().err == ""


def test_70b_needs_checkpointed_activations_and_cannot_shrink_far(job_file, tmp_path, capsys):
    seventy = shape(tmp_path, SEVENTY)
    overrides = ["train.strategy=fsdp", "train.workers=32", "train.global_batch_sequences=32"]
    check_fit(seventy, load_job(job_file, overrides), 4096, H100_BYTES)
    assert "train.activation_checkpointing=true" in capsys.readouterr().err
    job = load_job(job_file, [*overrides, "train.activation_checkpointing=true"])
    assert 16 < fewest_workers(seventy, job, 4096, H100_BYTES) < 32


def test_the_estimate_for_a_job(job_file):
    estimate = memory_per_gpu(load_job(job_file), 128)
    assert estimate.state_bytes == 16 * estimate.parameters < estimate.total_bytes


def test_ddp_needs_room_to_move_its_gradients(job_file, tmp_path, capsys):
    model = shape(tmp_path, {**EIGHT, "num_hidden_layers": 15, "vocab_size": 128})
    job = load_job(job_file, ["train.workers=2", "train.activation_checkpointing=true"])
    # 16 bytes a parameter, and for a moment a second copy of the gradients.
    check_fit(model, job, 128, 19 * model.parameters)
    assert "estimated to take" in capsys.readouterr().err
    check_fit(model, load_job(job_file, ["train.activation_checkpointing=true"]), 128, 19 * model.parameters)
    assert capsys.readouterr().err == ""
