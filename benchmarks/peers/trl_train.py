"""Two epochs with TRL's SFTTrainer on a CPU, from raw conversations. Prints what the second took.

Usage: python trl_train.py MODEL CONVERSATIONS.jsonl SETTINGS_AS_JSON
"""

import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import TrainerCallback, TrainerControl, TrainerState
from trl import SFTConfig, SFTTrainer


class SecondEpoch(TrainerCallback):
    """The seconds of the second epoch, and the batches that the model got in it."""

    def __init__(self) -> None:
        self.batches: list[dict[str, torch.Tensor]] = []
        self.started, self.seconds, self.steps = 0.0, 0.0, 0

    def on_epoch_begin(self, *_given: object, **_named: object) -> None:
        self.batches.clear()
        self.started, self.steps = time.perf_counter(), 0

    def on_step_end(
        self, _config: SFTConfig, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        self.steps += 1
        if state.global_step == 1:
            control.should_epoch_stop = True  # One step warms a CPU up, and more would only take long.

    def on_epoch_end(self, *_given: object, **_named: object) -> None:
        self.seconds = time.perf_counter() - self.started

    def rows(self) -> list[list[int]]:
        """The batches' rows without padding, and cut apart where they were packed."""
        rows = []
        for batch in self.batches:
            for number, line in enumerate(batch["input_ids"]):
                if "attention_mask" in batch:
                    rows.append(line[batch["attention_mask"][number].bool()].tolist())
                else:
                    starts = (batch["position_ids"][number] == 0).nonzero().flatten().tolist()
                    rows += [row.tolist() for row in line.tensor_split(starts[1:])]
        return rows


def train_and_report(trainer: SFTTrainer) -> None:
    epoch, training_step = SecondEpoch(), trainer.training_step

    def noted_step(model: torch.nn.Module, inputs: dict[str, torch.Tensor], *more: Any) -> torch.Tensor:
        epoch.batches.append(dict(inputs))
        return training_step(model, inputs, *more)

    trainer.training_step = noted_step
    trainer.add_callback(epoch)
    trainer.train()
    labels = sum(int((batch["labels"][:, 1:] != -100).sum()) for batch in epoch.batches)
    print(
        json.dumps({"seconds": epoch.seconds, "steps": epoch.steps, "labels": labels, "rows": epoch.rows()})
    )


def main(model_folder: str, conversations: str, settings: str) -> None:
    dataset = Dataset.from_list([json.loads(line) for line in Path(conversations).read_bytes().splitlines()])
    with tempfile.TemporaryDirectory() as folder:
        # Not bf16: most CPUs would emulate it, which would slow the peer.
        config = SFTConfig(
            folder, num_train_epochs=2, save_strategy="no", use_cpu=True, bf16=False, **json.loads(settings)
        )
        train_and_report(SFTTrainer(model_folder, config, train_dataset=dataset))


if __name__ == "__main__":
    main(*sys.argv[1:])
