"""Two epochs with transformers' Trainer, on rows that are tokenized already. Prints what the second took.

Usage: python trainer.py MODEL ROWS.json grouped|flattened ROWS_A_PASS PASSES_A_STEP
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers


class SecondEpoch(transformers.TrainerCallback):
    """Its seconds, and the batches that the model got in it."""

    def __init__(self) -> None:
        self.batches, self.started, self.seconds, self.steps = [], 0.0, 0.0, 0

    def on_epoch_begin(self, *_given, **_named) -> None:
        self.batches.clear()
        self.started, self.steps = _now(), 0

    def on_step_end(self, _arguments, state, control, **_named) -> None:
        self.steps += 1
        if state.global_step == 1 and not torch.cuda.is_available():
            control.should_epoch_stop = True  # One step warms a CPU up, and more would only take long.

    def on_epoch_end(self, *_given, **_named) -> None:
        self.seconds = _now() - self.started

    def rows(self) -> list[list[int]]:
        """Without padding, and cut apart where they were packed."""
        rows = []
        for batch in self.batches:
            for number, line in enumerate(batch["input_ids"]):
                if "attention_mask" in batch:
                    rows.append(line[batch["attention_mask"][number].bool()].tolist())
                else:
                    starts = (batch["position_ids"][number] == 0).nonzero().flatten().tolist()
                    rows += [row.tolist() for row in line.tensor_split(starts[1:])]
        return rows


def _now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def common_arguments(folder: str) -> dict:
    """bf16 only on a GPU: most CPUs would emulate it, which would slow the peer."""
    on_gpu = torch.cuda.is_available()
    return {"output_dir": folder, "num_train_epochs": 2, "save_strategy": "no", "bf16": on_gpu}


def train_and_report(trainer: transformers.Trainer) -> None:
    epoch, training_step = SecondEpoch(), trainer.training_step

    def noted_step(model, inputs, *more):
        epoch.batches.append(dict(inputs))
        return training_step(model, inputs, *more)

    trainer.training_step = noted_step
    trainer.add_callback(epoch)
    trainer.train()
    labels = sum(int((batch["labels"][:, 1:] != -100).sum()) for batch in epoch.batches)
    print(
        json.dumps({"seconds": epoch.seconds, "steps": epoch.steps, "labels": labels, "rows": epoch.rows()})
    )


def main(model_folder: str, rows: str, way: str, rows_a_pass: str, passes_a_step: str) -> None:
    torch.backends.cuda.enable_cudnn_sdp(False)  # It would plan anew for the shape of nearly every batch.
    grouped = way == "grouped"
    flash = not grouped and transformers.utils.is_flash_attn_2_available()
    model = transformers.AutoModelForCausalLM.from_pretrained(
        model_folder, dtype=torch.float32, attn_implementation="flash_attention_2" if flash else "sdpa"
    )
    model.config.use_cache = False
    if grouped:
        tokenizer = transformers.AutoTokenizer.from_pretrained(model_folder)
        tokenizer.pad_token = tokenizer.eos_token
        collator = transformers.DataCollatorForSeq2Seq(tokenizer)
    else:
        collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=flash)
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            **common_arguments(folder),
            per_device_train_batch_size=int(rows_a_pass),
            gradient_accumulation_steps=int(passes_a_step),
            train_sampling_strategy="group_by_length" if grouped else "random",
        )
        dataset = json.loads(Path(rows).read_bytes())
        train_and_report(transformers.Trainer(model, arguments, collator, dataset))


if __name__ == "__main__":
    main(*sys.argv[1:])
