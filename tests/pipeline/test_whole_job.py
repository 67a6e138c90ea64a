"""Raw conversations in, a model out: on two Ray nodes, with MinIO between them."""

from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

import psutil
from transformers import AutoModelForCausalLM, AutoTokenizer

from aios_ray.pretrained import fetch
from aios_ray.runs.run import Run
from aios_ray.storage import open_storage
from tests.support import aios, aios_json, write_job, write_jsonl
from tests.support.models import TEMPLATE, conversations, tiny_model
from tests.training.reference import curve


def is_tokenizing(node):
    """Whether one of its processes has loaded the fast template engine, which only tokenizing does."""
    for process in psutil.Process(node.pid).children(recursive=True):
        with suppress(OSError):
            if "minijinja" in Path(f"/proc/{process.pid}/maps").read_text():
                return True
    return False


def test_the_whole_job(ray_cluster, s3, tmp_path):
    bucket = open_storage(s3)
    for number in range(8):
        bucket.put(
            f"raw{number}/chat.jsonl", write_jsonl(tmp_path / "chat.jsonl", conversations(1000, number))
        )
    for file in tiny_model(tmp_path / "tiny").iterdir():
        bucket.put(f"tiny/{file.name}", file)
    job = write_job(
        tmp_path,
        storage=f"{s3}/storage",
        model={"name_or_path": f"{s3}/tiny"},
        data={
            "sources": [f"{s3}/raw{number}/" for number in range(8)],
            "max_seq_length": 128,
            "executor": "ray",
        },
        train={"workers": 2, "max_steps": 30, "learning_rate": 0.01},
    )

    tokenizing = set()
    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(aios_json, "train", job, env=ray_cluster.env)
        while not wait([training], 0.5).done and len(tokenizing) < 2:
            tokenizing |= {node.pid for node in ray_cluster.nodes if is_tokenizing(node)}
    first = training.result()

    assert len(tokenizing) == 2
    run = Run(open_storage(f"{s3}/storage"), "job")
    assert (first["steps"], first["model"], first["metrics"]) == (
        30,
        run.url("model"),
        run.url("metrics.jsonl"),
    )
    assert curve(run, "workers") == [2] * 30
    assert curve(run)[-1] < curve(run)[0] / 2
    folder = fetch(first["model"], "main", ["*"]).folder
    assert AutoTokenizer.from_pretrained(folder).chat_template == TEMPLATE
    assert AutoModelForCausalLM.from_pretrained(folder).config.model_type == "llama"

    shards = sorted(run.storage.entries("shards"))
    second = aios("train", job, env=ray_cluster.env)
    assert "found in the cache" in aios("prepare", job, env=ray_cluster.env).stdout
    assert "was finished already" in second.stdout
    assert sorted(run.storage.entries("shards")) == shards
