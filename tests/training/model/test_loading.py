"""Models that cannot be loaded, or only on trust."""

from pathlib import Path

from safetensors.torch import load_file, save_file

from tests.support.models import tiny_model


def test_missing_weights_never_start_at_random(pool, job, tmp_path):
    file = tiny_model(tmp_path) / "model.safetensors"
    save_file({name: t.clone() for name, t in load_file(file).items() if name != "lm_head.weight"}, file)
    assert "lacks 1 of its weights" in pool.failure(job(f"model.name_or_path={tmp_path}"))


def test_a_cut_weights_file_is_named(pool, job, tmp_path):
    file = tiny_model(tmp_path) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:5000])
    assert f"Cannot load the model in {tmp_path}" in pool.failure(job(f"model.name_or_path={tmp_path}"))


def test_a_models_own_code_runs_only_when_trusted(pool, job, model, tmp_path):
    folder, sentinel = tiny_model(tmp_path / "model"), tmp_path / "ran"
    (folder / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        f"open({str(sentinel)!r}, 'w').close()\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
        "class OwnModel(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    config = folder / "config.json"
    own = '"own", "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}'
    config.write_text(config.read_text().replace('"llama"', own))
    settings = [f"model.name_or_path={folder}", f"tokenizer.name_or_path={model()}", "train.max_steps=1"]
    assert "model.trust_remote_code=true" in pool.failure(job(*settings))
    assert not sentinel.exists()
    trained = pool.train(job(*settings, "model.trust_remote_code=true"))
    assert sentinel.exists()
    assert Path(trained.run.url("model/own.py")).exists()
