"""The data half of an open-instruct fine-tuning script. Only the import of its functions has changed.

python examples/open_instruct_script.py --tokenizer_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct \
    --dataset_mixer_list chat.jsonl 1.0
"""

from dataclasses import dataclass, field

from torch.utils.data import DataLoader
from transformers import DataCollatorForSeq2Seq, HfArgumentParser

from aios_ray.dataset_transformation import (  # was: open_instruct.dataset_transformation
    INPUT_IDS_KEY,
    LABELS_KEY,
    TOKENIZED_SFT_DATASET_KEYS,
    TokenizerConfig,
    get_cached_dataset_tulu,
    visualize_token,
)


@dataclass
class Arguments:
    dataset_mixer_list: list[str]
    dataset_mixer_list_splits: list[str] = field(default_factory=lambda: ["train"])
    dataset_local_cache_dir: str = "local_dataset_cache"
    max_seq_length: int = 4096


def main(args: Arguments, tc: TokenizerConfig) -> None:
    tokenizer = tc.tokenizer
    dataset = get_cached_dataset_tulu(
        dataset_mixer_list=args.dataset_mixer_list,
        dataset_mixer_list_splits=args.dataset_mixer_list_splits,
        tc=tc,
        dataset_transform_fn=["sft_tulu_tokenize_and_truncate_v1", "sft_tulu_filter_v1"],
        transform_fn_args=[{"max_seq_length": args.max_seq_length}, {}],
        target_columns=TOKENIZED_SFT_DATASET_KEYS,
        dataset_local_cache_dir=args.dataset_local_cache_dir,
    )
    dataset = dataset.shuffle(seed=42)
    dataset.set_format(type="pt", columns=TOKENIZED_SFT_DATASET_KEYS)
    visualize_token(dataset[0][INPUT_IDS_KEY], tokenizer)

    batches = DataLoader(dataset, batch_size=8, collate_fn=DataCollatorForSeq2Seq(tokenizer))
    trained_tokens = sum(int((batch[LABELS_KEY] != -100).sum()) for batch in batches)
    print(f"{len(dataset)} rows in {len(batches)} batches, {trained_tokens} trained tokens")


if __name__ == "__main__":
    main(*HfArgumentParser((Arguments, TokenizerConfig)).parse_args_into_dataclasses())
