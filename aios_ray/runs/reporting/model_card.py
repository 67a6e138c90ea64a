"""The model card of an exported model."""

import json
import re

from aios_ray.runs.metrics import Metrics
from aios_ray.runs.run_spec import RunSpec


def model_card(name: str, run_spec: RunSpec, step: int, metrics: list[Metrics]) -> str:
    header = ["library_name: transformers", "pipeline_tag: text-generation", "tags: [aios-ray, sft]"]
    if run_spec.model.commit:
        header.append(f"base_model: {json.dumps(run_spec.model.name)}")
    reached = next((entry for entry in metrics if entry["step"] == step), {})
    facts = {
        "base_model": run_spec.model.name,
        "base_model_commit": run_spec.model.commit,
        "dataset_key": run_spec.dataset_key,
        "step": step,
        **{name: reached.get(name) for name in ("loss", "eval_loss", "eval_loss_by_source")},
    }
    sections = {
        "Training": facts,
        "Settings": run_spec.settings(),
        "Data": run_spec.data,
        "Versions": run_spec.versions,
    }
    adapter = (
        " The LoRA adapter alone is in `adapter/`; the weights here have it merged." if run_spec.lora else ""
    )
    return "\n".join(
        [
            *("---", *header, "---", ""),
            f"# {name}\n",
            f"Fine-tuned with aios-ray. The tokenizer has the chat template that was trained.{adapter}\n",
            *(f"## {title}\n\n{_block(values)}\n" for title, values in sections.items()),
        ]
    )


def _block(values: dict[str, object]) -> str:
    """Return a YAML block, fenced by more backticks than any value has, so that users' text stays text."""
    lines = "\n".join(f"{name}: {json.dumps(value)}" for name, value in values.items() if value is not None)
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", lines))])
    return f"{fence}yaml\n{lines}\n{fence}"
