import struct
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
from tensorboardX.proto.event_pb2 import Event

from aios_ray.runs.reporting import trackers
from aios_ray.runs.run_spec import RunSpec


@pytest.fixture
def track(drive):
    """Sends the losses of the steps after `resumed_from`, and returns the notes."""
    run = drive().run

    def send(names, resumed_from, *losses):
        notes = []
        with trackers.tracking(names, run, run.read("run.json", RunSpec), resumed_from, notes.append) as log:
            for step, loss in enumerate(losses, resumed_from + 1):
                log({"step": step, "loss": loss, "eval_loss_by_source": {"s3://a b/*.jsonl": loss}})
        return notes

    send.run = run
    return send


def events(path):
    data = path.read_bytes()
    while data:
        (size,) = struct.unpack_from("<Q", data)
        yield Event.FromString(data[12 : 12 + size])
        data = data[16 + size :]


def test_tensorboard(track):
    assert track(("tensorboard",), 0, 4.0, 3.0) == track(("tensorboard",), 2, 2.0) == []
    files = sorted(Path(track.run.url("tensorboard")).iterdir())
    found = [(e.step, v.tag, v.simple_value) for file in files for e in events(file) for v in e.summary.value]
    assert [(step, value) for step, tag, value in found if tag == "loss"] == [(1, 4), (2, 3), (3, 2)]


def test_mlflow(track, isolated, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    mlflow = pytest.importorskip("mlflow", reason="mlflow is not installed: install the extra of that name")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    assert track(("mlflow",), 0, 4.0, 3.0) == track(("mlflow",), 2, 2.0) == []
    (tracked,) = mlflow.search_runs(experiment_names=["aios-ray"], output_format="list")
    history = mlflow.MlflowClient().get_metric_history(tracked.info.run_id, "loss")
    assert [(entry.step, entry.value) for entry in history] == [(1, 4), (2, 3), (3, 2)]
    assert tracked.data.params["train.max_steps"] == "6"


def test_wandb(track, isolated, tmp_path, monkeypatch):
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "DIR": str(tmp_path)}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    wandb = pytest.importorskip("wandb", reason="wandb is not installed: install the extra of that name")
    assert track(("wandb",), 0, 4.0, 3.125) == []
    wandb.teardown()
    (file,) = tmp_path.glob("wandb/offline-*/*.wandb")
    assert b"3.125" in file.read_bytes()


def test_a_tracker_that_fails_or_hangs_stops_nothing(track, monkeypatch):
    released = threading.Event()

    @contextmanager
    def failing(*_):
        raise ConnectionError("https://user:secret@tracker")
        yield

    @contextmanager
    def hanging(*_):
        yield lambda *_: released.wait()

    monkeypatch.setattr(trackers, "_CLOSE_SECONDS", 2)
    monkeypatch.setitem(trackers.TRACKERS, "wandb", failing)
    monkeypatch.setitem(trackers.TRACKERS, "mlflow", hanging)
    (note,) = track(("wandb", "mlflow"), 0, 4.0, 3.0)
    released.set()
    assert note.startswith("Warning: wandb failed (ConnectionError")
    assert "secret" not in note
