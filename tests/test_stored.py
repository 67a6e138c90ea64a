"""What earlier releases stored goes on opening. scripts/stored_fixtures.py made each folder of stored/."""

import json
import re
import shutil
from pathlib import Path

import msgspec
import pytest
import xxhash

import aios_ray
from aios_ray import dataset_transformation
from aios_ray.batching.plan import StepIndex
from aios_ray.batching.windows import PLAN_VERSION
from aios_ray.cache.build.statistics import STATISTICS_FORMAT
from aios_ray.cache.format.keys import SELECTION_VERSION
from aios_ray.cache.format.manifest import MANIFEST_FORMAT
from aios_ray.cache.format.shard import SHARD_FORMAT
from aios_ray.dataset_transformation._store import TABLE_FORMAT
from aios_ray.runs import run
from aios_ray.runs.checkpoints import MARKER, CheckpointMarker, LastCheckpoint
from aios_ray.runs.history import History
from aios_ray.runs.memory.tuning import CompileFailure, MemoryLimit
from aios_ray.runs.metrics import WorkerProgress
from aios_ray.runs.migrations import migrated
from aios_ray.runs.run_spec import PinnedPrecision, RunSpec
from aios_ray.sources.blocks import info
from aios_ray.sources.reader import READER
from aios_ray.storage import open_storage
from aios_ray.tokenization.tokenized import TRANSFORM_VERSION
from aios_ray.tokenization.tokenizer.spec import BUNDLE_FORMAT
from tests.cli.in_process import aios, aios_json, as_the_only_worker
from tests.support import ROOT

STORED = ROOT / "tests/stored"
FOLDERS = sorted(expected.parent for expected in STORED.glob("*/expected.json"))
VERSIONS = {
    "blocks": info.FORMAT,
    "tokenizer": BUNDLE_FORMAT,
    "shard": SHARD_FORMAT,
    "manifest": MANIFEST_FORMAT,
    "statistics": STATISTICS_FORMAT,
    "table": TABLE_FORMAT,
    "run and checkpoint": run.FORMAT,
    "reader": READER,
    "transform": TRANSFORM_VERSION,
    "selection": SELECTION_VERSION,
    "plan": PLAN_VERSION,
}


def digests(dataset):
    return [xxhash.xxh3_64_hexdigest(repr((row["input_ids"], row["labels"])).encode()) for row in dataset]


def curves(metrics):
    steps = [json.loads(line) for line in Path(metrics).read_text().splitlines()]
    return {name: [step[name] for step in steps] for name in ("step", "trained_tokens", "loss", "grad_norm")}


def table(source, **arguments):
    """Through open-instruct's API."""
    return dataset_transformation.get_cached_dataset_tulu(
        [source, "1.0"],
        ["train"],
        dataset_transformation.TokenizerConfig("./base"),
        ["sft_tulu_tokenize_and_truncate_v1"],
        [{"max_seq_length": 32}],
        dataset_local_cache_dir="tables",
        **arguments,
    ).to_list()


def files(*folders):
    found = (file for folder in folders for file in Path(folder).rglob("*") if file.is_file())
    return {file: (file.stat().st_ino, file.stat().st_mtime_ns) for file in found}


def names_in(value, above=""):
    if isinstance(value, dict):
        return {
            n for key, part in value.items() for n in {f"{above}/{key}", *names_in(part, f"{above}/{key}")}
        }
    return {name for part in value for name in names_in(part, above)} if isinstance(value, list) else set()


@pytest.fixture(params=FOLDERS, ids=lambda folder: folder.name)
def expected(request, tmp_path, monkeypatch):
    """The test runs in a copy of the folder, on a machine that has never seen it."""
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "copy"))
    monkeypatch.setenv("AIOS_STORAGE", "storage")
    monkeypatch.setenv("AIOS_SCRATCH", str(tmp_path / "scratch"))
    return json.loads(Path("expected.json").read_text())


def test_today_s_versions_are_stored_and_documented():
    stored = [json.loads((folder / "expected.json").read_text())["versions"] for folder in FOLDERS]
    assert VERSIONS in stored, "add a folder with scripts/stored_fixtures.py, and keep the old ones"
    documented = re.findall(r"^\| ([a-z ]+) \| (\d+) \|", (ROOT / "docs/compatibility.md").read_text(), re.M)
    assert {name: int(version) for name, version in documented} == VERSIONS


def test_the_dataset_has_its_rows(expected):
    for split, rows in expected["rows"].items():
        assert digests(aios_ray.open_dataset(expected["key"], split=split)) == rows
    [report] = aios_json("cache", "verify")["datasets"]
    assert (report["key"], report["ok"]) == (expected["key"], True)
    assert expected["key"] in aios("cache", "show", expected["key"])


def test_the_same_input_is_a_hit_and_nothing_is_rewritten(expected):
    before = files("chat", "storage/shards", "storage/tokenizers")
    assert aios_json("preprocess-dataset", "chat")["status"] == "current"
    prepared = aios_json("prepare", "job.yaml")
    assert (prepared["status"], prepared["key"]) == ("hit", expected["key"])
    assert aios_json("prepare", "job.yaml", "data.seed=1")["shards_built"] == 0
    assert files("chat", "storage/shards", "storage/tokenizers") == before


def test_the_stored_blocks_and_tokenizer_give_the_same_rows_again(expected):
    for folder in ("chat/raw", "storage/shards", "storage/datasets"):
        shutil.rmtree(folder)
    prepared = aios_json("prepare", "job.yaml")
    assert prepared["status"] == "built"
    assert digests(aios_ray.open_dataset(prepared["key"])) == expected["rows"]["train"]


def test_the_table_is_found_by_its_hash(expected):
    (folder,) = Path("tables/open_instruct").iterdir()
    assert digests(table("gone.jsonl", dataset_config_hash=folder.name)) == expected["table"]


def test_the_same_call_has_the_table_s_hash(expected):
    before = files("tables/open_instruct")
    assert digests(table("chat/raw/b.jsonl")) == expected["table"]
    assert files("tables/open_instruct") == before


def test_every_stored_name_in_a_run_is_still_read(expected):
    """A field that is renamed in the code keeps its stored name, or the migration renames that too."""
    kinds = {
        run.RUN_SPEC: RunSpec,
        run.PRECISION: PinnedPrecision,
        run.LAST_CHECKPOINT: LastCheckpoint,
        run.MEMORY_LIMIT: MemoryLimit,
        run.COMPILE_FAILURE: CompileFailure,
        run.STEP_INDEX: StepIndex,
        run.HISTORY: History,
        run.PROGRESS: WorkerProgress,
        run.RESULT: run.Result,
        MARKER: CheckpointMarker,
    }
    storage = open_storage("storage")
    records = [path for path in Path("storage/runs").rglob("*.json") if path.name in kinds]
    assert len(records) >= 11
    for path in records:
        fields = migrated(storage, path.relative_to("storage").as_posix(), path.read_bytes())
        read = msgspec.to_builtins(msgspec.convert(fields, kinds[path.name]))
        assert names_in(fields) - {"/format", "/checksum"} <= names_in(read), path


def test_the_runs_are_shown(expected):
    before = files("storage/runs")
    for name, checkpoints in [("finished", [6]), ("unfinished", [3])]:
        shown = aios_json("runs", "show", name)
        assert (shown["status"], shown["checkpoints"]) == (name, checkpoints)
        assert shown["dataset_key"] == expected["key"]
        assert shown["settings"]["train.precision"] == "fp32"
    assert files("storage/runs") == before


def test_a_stored_checkpoint_exports_the_stored_model(expected):
    Path("again").mkdir()
    pin = Path("storage/runs/finished/run.json")  # It names the base where the fixture was made.
    pin.write_text(pin.read_text().replace("/tmp/aios-ray-stored", str(Path.cwd())))
    aios("runs", "export", "finished", "--output", "again")
    stored = Path("storage/runs/finished/model/model.safetensors")
    assert Path("again/model.safetensors").read_bytes() == stored.read_bytes()


def test_the_unfinished_run_resumes_and_the_finished_one_is_returned(isolated, expected):
    pins = {path: path.read_bytes() for path in Path("storage/runs").glob("*/run.json")}
    with as_the_only_worker():
        assert aios_json("train", "job.yaml", "name=finished")["status"] == "already_finished"
        resumed = aios_json("train", "job.yaml", "name=unfinished")
    assert {path: path.read_bytes() for path in pins} == pins
    assert aios_json("runs", "show", "unfinished")["attempts"][-1]["resumed_from"] == 3
    for name, values in curves(resumed["metrics"]).items():
        assert values == pytest.approx(expected["curves"][name], rel=1e-4), name
