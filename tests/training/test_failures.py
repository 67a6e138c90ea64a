import errno
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from aios_ray.errors import AiosError, UsageError
from aios_ray.pretrained import HubUnavailable
from aios_ray.runs.checkpoints import kept_steps
from aios_ray.runs.history import read_history
from aios_ray.runs.maintenance import all_runs
from aios_ray.runs.memory.fit import OutOfMemory, SteppedDown
from aios_ray.runs.run import Run
from aios_ray.runs.worker_spec import Interruption
from aios_ray.storage import Refused, StorageError, open_storage
from aios_ray.training.failures import explained
from tests.support.models import tiny_model
from tests.training.crew import exhaust_memory, hang_at, have_a_bug, spoil_at, stop_after
from tests.training.reference import curve


def failure(crew, job, *faults):
    """The message of a failure that must not be retried."""
    with pytest.raises(AiosError) as caught:
        crew.train(job, *faults)
    assert not isinstance(caught.value, Interruption)
    return str(caught.value)


def test_a_loss_that_is_not_finite_stops_before_the_weights_are_spoiled(crew, job, straight):
    made = job(workers=2, checkpoint_every_steps=1)
    message = failure(crew, made, partial(spoil_at, 3))
    assert "Step 3 is not finite" in message
    assert "--step 3" in message
    run = Run(open_storage(made.storage), made.name)
    assert (kept_steps(run), curve(run, "step")) == ([1, 2], [1, 2])
    assert curve(crew.train(made).run) == pytest.approx(curve(straight.run), rel=1e-5)


def test_out_of_memory_names_the_settings_that_help(crew, job):
    message = failure(crew, job(micro_batch_sequences=2, activation_checkpointing=False), exhaust_memory)
    assert "out of memory" in message
    for setting in ("sequences=auto", "activation_checkpointing=auto", "strategy=fsdp", "lora.rank"):
        assert setting in message


def test_after_out_of_memory_each_attempt_takes_less_until_nothing_is_left(crew, job, straight):
    made = job(workers=2)
    for told in ("at least 1 of 2 layers", "at least 2 of 2 layers"):
        with pytest.raises(SteppedDown, match=told):
            crew.train(made, exhaust_memory)
    with pytest.raises(Interruption):
        crew.train(made, partial(stop_after, 3))
    assert "keep the run: train.strategy=fsdp" in failure(crew, made, exhaust_memory)
    run = crew.train(made).run
    assert "memory_limit.json to undo" in read_history(run).attempts[2].notes[0]
    assert [attempt.path.recomputed_layers for attempt in read_history(run).attempts] == [0, 1, 2, 2, 0]
    assert curve(run) == pytest.approx(curve(straight.run), rel=1e-5)


@pytest.mark.parametrize(
    ("error", "of_the_gpu"),
    [
        (torch.OutOfMemoryError("CUDA out of memory."), True),
        (RuntimeError("CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate"), True),
        (MemoryError(), False),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), False),
    ],
)
def test_only_a_gpu_s_own_memory_makes_its_passes_smaller(job, monkeypatch, error, of_the_gpu):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    with pytest.raises(AiosError, match="ran out of") as caught, explained(job()):
        raise error
    assert isinstance(caught.value, OutOfMemory) == of_the_gpu
    assert ("gpuWorkers.memory" in str(caught.value)) != of_the_gpu


def test_a_bug_is_not_retried(crew, job):
    assert "IndexError" in failure(crew, job(), have_a_bug)


def test_a_hung_collective_times_out(crew, job, straight):
    crew.train(job(workers=2, max_steps=1))  # Both workers have finished their imports after this.
    with pytest.raises(Interruption, match=r"timed out after 0.1 minutes \(train.hang_timeout_minutes\)"):
        crew.train(job(workers=2, hang_timeout_minutes=0.1), partial(hang_at, 2, 8))


@pytest.mark.parametrize(
    ("error", "retried"),
    [
        (StorageError("The store is away."), True),
        (HubUnavailable("The Hub is away."), True),
        (Refused("Wrong credentials."), False),
        (torch.distributed.DistBackendError("NCCL error: remote process exited"), True),
        (torch.AcceleratorError("CUDA error: uncorrectable ECC error encountered"), True),
        (torch.AcceleratorError("CUDA error: device-side assert triggered"), False),
        (torch.OutOfMemoryError("CUDA out of memory."), False),
        (RuntimeError("mat1 and mat2 shapes cannot be multiplied"), False),
    ],
)
def test_only_what_may_pass_is_retried(job, error, retried):
    with pytest.raises(AiosError) as caught, explained(job()):
        raise error
    assert isinstance(caught.value, Interruption) == retried


@pytest.mark.parametrize(
    ("cause", "message"),
    [
        ("Error while creating shared memory segment", "NCCL says: Error while creating shared memory"),
        ("Cuda failure 2 'out of memory'", "ran out of memory"),
    ],
)
def test_nccl_s_own_cause_is_kept(job, cause, message):
    with pytest.raises(AiosError, match=message), explained(job()):
        raise torch.distributed.DistBackendError(
            f"NCCL error in: a.cpp:1\nncclSystemError\nLast error:\n{cause}"
        )


def test_a_full_disk_is_not_retried(job, tmp_path):
    full = mock.patch("os.fsync", side_effect=OSError(errno.ENOSPC, "No space left on device"))
    with pytest.raises(Refused, match="Free some space"), explained(job()), full:
        open_storage(tmp_path).put("checkpoint", b"weights")


def test_a_job_that_fails_before_its_first_step_can_simply_be_corrected(crew, job):
    wrong = job("model.lora.target_modules=[query]", max_steps=1)
    with pytest.raises(UsageError, match=r"has no query\. Choose from down_proj, gate_proj, k_proj"):
        crew.train(wrong)
    assert wrong.name not in [run.name for run in all_runs(open_storage(wrong.storage))]
    assert crew.train(job("model.lora.target_modules=[q_proj]", f"name={wrong.name}", max_steps=1)).steps == 1


def test_tokens_beyond_the_embedding_are_named(crew, job, model):
    assert "embedding has 100 rows" in failure(crew, job(f"model.name_or_path={model(vocab_size=100)}"))


def test_rows_beyond_learned_positions_are_refused(crew, job, model):
    assert "data.max_seq_length=16" in failure(
        crew, job(f"model.name_or_path={model('gpt2', n_positions=16)}")
    )


def test_missing_weights_never_start_at_random(crew, job, tmp_path):
    file = tiny_model(tmp_path) / "model.safetensors"
    save_file({name: t.clone() for name, t in load_file(file).items() if name != "lm_head.weight"}, file)
    assert "lacks 1 of its weights" in failure(crew, job(f"model.name_or_path={tmp_path}"))


def test_a_cut_weights_file_is_named(crew, job, tmp_path):
    file = tiny_model(tmp_path) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:5000])
    assert f"Cannot load the model in {tmp_path}" in failure(crew, job(f"model.name_or_path={tmp_path}"))


def test_a_models_own_code_runs_only_when_trusted(crew, job, model, tmp_path):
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
    assert "model.trust_remote_code=true" in failure(crew, job(*settings))
    assert not sentinel.exists()
    trained = crew.train(job(*settings, "model.trust_remote_code=true"))
    assert sentinel.exists()
    assert Path(trained.run.url("model/own.py")).exists()
