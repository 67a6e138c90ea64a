"""The names that other programs are written against. Each has a line in public_surface.txt, and stays."""

import inspect
import json
import re
import typing
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import typer

import aios_ray
from aios_ray import dataset_transformation
from aios_ray.cache.read.dataset import Dataset
from aios_ray.cli.main import app
from aios_ray.job.file import dotted, settings_of
from aios_ray.submit.jobs import JobStatus
from tests.cli.in_process import aios_json, as_the_only_worker
from tests.support import ROOT, write_jsonl
from tests.support.models import conversations, tiny_model

LIST = Path(__file__).with_name("public_surface.txt")
OF_A_DATASET = ["__getitem__", "__iter__", "__len__", "statistics", "tokenizer_folder"]
"""What `open_dataset` returns has other members, which are for this package alone."""


def check(kind, names):
    present = {f"{kind} {name}" for name in names}
    listed = {line for line in LIST.read_text(encoding="utf-8").splitlines() if line.startswith(f"{kind} ")}
    gone, new = ("\n".join(sorted(lines)) for lines in (listed - present, present - listed))
    problems = [f"These are released, and must stay:\n{gone}"] * bool(gone)
    problems += [f"These are new. Name them with care, and add them to {LIST.name}:\n{new}"] * bool(new)
    if problems:
        pytest.fail("\n".join(problems), pytrace=False)


def test_python():
    def names():
        for module in (aios_ray, dataset_transformation):
            for name in module.__all__:
                yield from with_arguments(f"{module.__name__}.{name}", getattr(module, name))
        yield from (f"aios_ray.open_dataset().{name}" for name in OF_A_DATASET if hasattr(Dataset, name))
        for name in vars(dataset_transformation.TokenizerConfig):
            if (
                not name.startswith("_")
                and name not in dataset_transformation.TokenizerConfig.__annotations__
            ):
                yield f"{dataset_transformation.__name__}.TokenizerConfig().{name}"

    def with_arguments(name, value):
        yield name
        if inspect.isfunction(value) or hasattr(value, "__dataclass_fields__"):
            for position, argument in enumerate(inspect.signature(value).parameters.values(), 1):
                optional = "" if argument.default is argument.empty else f"={argument.default!r}"
                yield f"{name} {position:2} {argument.name}{optional}"

    check("python", names())


def test_commands():
    def names(path, command):
        yield path
        arguments = [p for p in command.params if p.param_type_name == "argument"]
        yield from (f"{path} argument {position}" for position, _ in enumerate(arguments, 1))
        yield from (f"{path} {flag}" for p in command.params if p not in arguments for flag in p.opts)
        for name, inner in getattr(command, "commands", {}).items():
            if not inner.hidden:
                yield from names(f"{path} {name}", inner)

    check("command", names("aios", typer.main.get_command(app)))


def test_settings():
    def choices(annotation):
        for inner in typing.get_args(annotation):
            yield from [inner] if isinstance(inner, str) else choices(inner)

    def names():
        for place, field in settings_of():
            yield dotted(place)
            yield from (f"{dotted(place)} {choice}" for choice in choices(field.annotation))
        yield from (f"tokenizer.chat_template {name}" for name in dataset_transformation.CHAT_TEMPLATES)

    check("setting", names())


def test_chart_values():
    def names(schema, above=""):
        for name, inner in schema.get("properties", {}).items():
            yield above + name
            yield from names(inner, f"{above}{name}.")

    check("chart", names(json.loads((ROOT / "helm/aios-ray/values.schema.json").read_text())))


def test_variables():
    code = "".join(file.read_text(encoding="utf-8") for file in (ROOT / "aios_ray").rglob("*.py"))
    check("variable", re.findall(r'"(AIOS_[A-Z_]+)"', code))


def test_the_keys_of_results(isolated, tmp_path, monkeypatch):
    """And of the objects in the lists that they print. A stand-in takes the place of a cluster."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("AIOS_STORAGE", str(tmp_path / "storage"))
    tiny_model(tmp_path / "tiny")
    write_jsonl(tmp_path / "data/chat.jsonl", conversations(20))
    job, names = ["job.yaml", "name=run", "train.device=cpu", "data.sources.0.eval_rows=2"], []

    def keys(result, above):
        for key, value in result.items():
            yield f"{above}{key}"
            if isinstance(value, list) and value and isinstance(value[0], dict):
                yield from keys(value[0], f"{above}{key}[].")

    def run(command, *arguments):
        result = aios_json(*command.split(), *arguments)
        names.extend(keys(result, f"{command}: "))
        return result

    run("init", "data", "--model", "tiny")
    run("preprocess-dataset", "data")
    run("plan", *job)
    key = run("prepare", *job)["key"]
    run("inspect", *job, "--step", "1")
    with as_the_only_worker():
        metrics = Path(run("train", *job)["metrics"])
    names.extend(keys(json.loads(metrics.read_text().splitlines()[0]), "metrics.jsonl: "))
    for command in ("runs ls", "cache ls", "cache verify", "cache gc"):
        run(command)
    for command in ("runs show", "runs export", "runs rm"):
        run(command, "run")
    for command in ("cache show", "cache rm"):
        run(command, key)

    submitted = mock.Mock(
        payloads=[SimpleNamespace(name="a", run="run", storage=None)], uploads=[], manifests=[]
    )
    status = JobStatus("a", "running", "2026-01-01T00:00:00Z")
    jobs = mock.Mock(**{"all.return_value": [status], "pending_reasons.return_value": []})
    with (
        mock.patch("aios_ray.submit.submission.to_kubernetes", return_value=submitted),
        mock.patch.multiple("aios_ray.cli.jobs", _jobs=lambda *_: jobs, _named=lambda *_: status),
    ):
        run("submit", "job.yaml")
        run("submit", "job.yaml", "--dry-run")
        run("jobs ls")
        for command in ("jobs status", "jobs cancel"):
            run(command, "a")
    check("json", names)
