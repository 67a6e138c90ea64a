# A base model learns to chat from a mix, with each kind of amount. For one node of 8 GPUs.
model:
  name_or_path: allenai/OLMo-2-0425-1B
tokenizer:
  chat_template: tulu
  add_bos: true
  reserved_slot_tokens: ["<think>", "</think>"]   # each becomes one token
data:
  sources:
    - path: hf://allenai/tulu-3-sft-personas-instruction-following
      eval_rows: 100
    - path: hf://allenai/tulu-3-sft-personas-code
      fraction: 0.5
    - path: hf://allenai/tulu-3-sft-personas-math
      rows: 20000
    - path: s3://YOUR-BUCKET/reasoning/*.jsonl   # answers that begin with <think>
      trained_tokens: 10000000
  overlong: drop   # reasoning that is cut has no answer
train:
  workers: 8
  epochs: 2
  global_batch_sequences: 32
  learning_rate: 3e-5
