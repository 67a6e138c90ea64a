"""Tiny models with random weights, and a small tokenizer and made-up conversations to go with them."""

import random
from functools import cache

from tests.support import chat

VOCABULARY = 384
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
WORDS = "red green blue amber river stone cloud field horse apple seven north".split()  # noqa: SIM905

_COMMON = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
FAMILIES = {
    "llama": {**_COMMON, "tie_word_embeddings": False},
    "qwen2": {**_COMMON, "tie_word_embeddings": True},
    "qwen3": {**_COMMON, "head_dim": 8},
    "olmo2": _COMMON,
    "gemma2": {**_COMMON, "head_dim": 8, "sliding_window": 6, "final_logit_softcapping": 2.0},
    "gemma3_text": {
        **_COMMON,
        "head_dim": 8,
        "sliding_window": 12,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0},
    "qwen3_moe": {
        **_COMMON,
        "head_dim": 8,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
    },
    "granite": {**_COMMON, "logits_scaling": 4.0},
    "phi3": _COMMON,
    "llama4_text": {
        **_COMMON,
        "head_dim": 8,
        "intermediate_size_mlp": 48,
        "num_local_experts": 2,
        "no_rope_layer_interval": 2,
        "max_position_embeddings": 4096,
    },
    # These two let packed rows see each other: one through its attention, one through a convolution.
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "lfm2": {**_COMMON, "layer_types": ["conv", "full_attention"], "block_multiple_of": 16},
}


def conversations(count, seed=0, words=WORDS):
    """The assistant repeats what the user says, so there is something to learn."""
    pick = random.Random(seed)
    said = (" ".join(pick.choices(words, k=pick.randint(3, 14))) for _ in range(count))
    return [chat(f"{number} {text}", text) for number, text in enumerate(said)]


@cache
def tokenizer():
    return built_tokenizer([" ".join([*WORDS, "think"]), "user\nassistant\n"], VOCABULARY)


def built_tokenizer(texts, vocabulary):
    """A byte-level BPE with a chat template and four reserved slots, in at most `vocabulary` tokens."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocabulary - 8,
        special_tokens=["<|eos|>", "<|start|>", "<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator(texts, trainer)
    core.add_tokens([f"<|extra_id_{number}|>" for number in range(4)])
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|eos|>", chat_template=TEMPLATE)


def tiny_model(folder, family="llama", dtype="float32", **changes):
    """Save a model of `family` with its tokenizer, and return the folder."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    ids = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
    # Weights larger than usual, so that a wrong mask or position shows in the loss.
    common = {**ids, "initializer_range": 0.1, **changes}
    if family == "gemma3":  # Its vision tower gets no gradient from text.
        vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = AutoConfig.for_model(
            family, text_config=FAMILIES["gemma3_text"] | common, vision_config=vision
        )
    else:
        config = AutoConfig.for_model(family, **FAMILIES[family] | common)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype)).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder
