"""TRL's `SFTTrainer`, up to its prepared dataset, with labels on the answers.

Usage: trl_prepare.py DATA TOKENIZER TEMPLATE CACHE PROCESSES

Prints the Arrow files of the result. With no `max_length`, TRL skips its passes that truncate and filter.
"""

import json
import sys
from pathlib import Path

import datasets
import transformers
import trl

data, name, template, cache, processes = sys.argv[1:]
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
tokenizer.chat_template = Path(template).read_text()
# The trainer insists on a model. This one costs no time.
model = transformers.LlamaForCausalLM(
    transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=1,
    )
)
trainer = trl.SFTTrainer(
    model=model,
    processing_class=tokenizer,
    train_dataset=datasets.load_dataset("json", data_files=data, split="train", cache_dir=cache),
    args=trl.SFTConfig(
        output_dir=cache,
        use_cpu=True,
        bf16=False,
        max_length=None,
        assistant_only_loss=True,
        dataset_num_proc=int(processes),
        report_to="none",
    ),
)
print(json.dumps([file["filename"] for file in trainer.train_dataset.cache_files]))
