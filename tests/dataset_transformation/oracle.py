"""What open-instruct's fine-tuning calls return, worked out by its method with plain `apply_chat_template`.

It uses nothing of aios-ray. A call is a dict of the arguments of `get_cached_dataset_tulu`, with the fields
of its `TokenizerConfig` under `tokenizer_config`.
"""

import json
from functools import cache
from pathlib import Path

import numpy as np

MASKED = -100
SEED = 42

_HEADER = "{% for m in messages %}<|{{ m.role }}|>{{ '\\n' + m.content }}"
_PROMPT = "{% endfor %}{{ '<|assistant|>\\n' if add_generation_prompt }}"
_TEMPLATES = {
    "tulu": _HEADER
    + "{{ '\\n' if m.role != 'assistant' else eos_token + ('' if loop.last else '\\n') }}"
    + _PROMPT,
    "zephyr": _HEADER + "{{ eos_token + '\\n' }}" + _PROMPT,
}


def expected(call):
    """Return the call's rows, and the statistics of each entry of its mixer list."""
    transform, (arguments, limits) = call["dataset_transform_fn"][0], call["transform_fn_args"]
    encode = _encoder(**call["tokenizer_config"])
    rows, statistics, mixer = [], [], call["dataset_mixer_list"]
    for name, text in zip(mixer[::2], mixer[1::2], strict=True):
        samples = [json.loads(line)["messages"] for line in Path(name).read_bytes().splitlines()]
        amount = float(text) if "." in text else int(text)
        taken = _taken(samples, amount)
        made = [_row(messages, encode, transform, arguments.get("max_seq_length")) for messages in taken]
        longest = limits.get("max_token_length", float("inf"))
        kept = [row for row in made if set(row["labels"]) != {MASKED} and len(row["input_ids"]) <= longest]
        tokens = sum(len(row["input_ids"]) for row in kept)
        rows += kept
        statistics.append(
            {
                "dataset_name": name,
                "dataset_split": "train",
                "initial_instances": len(taken),
                "final_instances": len(kept),
                "instances_filtered": len(taken) - len(kept),
                "frac_or_num_samples": amount,
                "original_dataset_size": len(samples),
                "is_upsampled": len(taken) > len(samples),
                "upsampling_factor": len(taken) / len(samples),
                "total_tokens": tokens,
                "trainable_tokens": tokens - sum(row["labels"].count(MASKED) for row in kept),
                "avg_tokens_per_instance": tokens / len(kept),
            }
        )
    return [{**row, "index": index} for index, row in enumerate(rows)], statistics


def _taken(samples, amount):
    """Return whole repeats of the samples in order, and then a seeded draw of the rest."""
    repeats, rest = divmod(int(amount * len(samples)) if isinstance(amount, float) else amount, len(samples))
    drawn = np.random.RandomState(SEED).choice(len(samples), rest, replace=False)
    return samples * repeats + [samples[position] for position in drawn]


def _row(messages, encode, transform, max_seq_length):
    ids = encode(messages)
    if transform in ("sft_tokenize_v1", "sft_tokenize_mask_out_prompt_v1"):
        prompt = encode(messages[:-1], add_generation_prompt=True)
        masked = 0 if transform == "sft_tokenize_v1" else len(prompt)
        labels = [MASKED] * masked + ids[masked:]
        return {
            "input_ids_prompt": prompt,
            "input_ids": ids,
            "attention_mask": [1] * len(ids),
            "labels": labels,
        }
    answers = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
    labels = [MASKED] * len(ids)
    for number in answers[-1:] if transform == "last_turn_tulu_tokenize_and_truncate_v1" else answers:
        # An answer's tokens are those that its message adds to the prompt before it.
        start = len(encode(messages[:number], add_generation_prompt=True))
        end = len(encode(messages[: number + 1]))
        labels[start:end] = ids[start:end]
    ids, labels = ids[:max_seq_length], labels[:max_seq_length]
    return {"input_ids": ids, "labels": labels, "attention_mask": [1] * len(ids)}


@cache
def _encoder(tokenizer_name_or_path, chat_template_name=None, add_bos=False):
    """Return a function from messages to token ids. It remembers them, as many calls share prefixes."""
    tokenizer = _tokenizer(tokenizer_name_or_path)
    template = _TEMPLATES[chat_template_name] if chat_template_name else tokenizer.chat_template
    template = "{{ bos_token }}" * add_bos + template

    @cache
    def encode(messages_json, **options):
        messages = json.loads(messages_json)
        return tokenizer.apply_chat_template(messages, chat_template=template, return_dict=False, **options)

    return lambda messages, **options: encode(json.dumps(messages), **options)


@cache
def _tokenizer(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)
