"""Two epochs with TRL's SFTTrainer, from raw conversations. Prints what the second took.

Usage: python trl_train.py MODEL CONVERSATIONS.jsonl SETTINGS_AS_JSON
"""

import json
import sys
import tempfile
from pathlib import Path

from datasets import Dataset
from trainer import common_arguments, train_and_report
from trl import SFTConfig, SFTTrainer


def main(model_folder: str, conversations: str, settings: str) -> None:
    dataset = Dataset.from_list([json.loads(line) for line in Path(conversations).read_bytes().splitlines()])
    with tempfile.TemporaryDirectory() as folder:
        config = SFTConfig(**common_arguments(folder), **json.loads(settings))
        train_and_report(SFTTrainer(model_folder, config, train_dataset=dataset))


if __name__ == "__main__":
    main(*sys.argv[1:])
