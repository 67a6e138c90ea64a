# A small model on the CPUs of one machine. Put your own conversations in place of ships_log.jsonl.
model:
  name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  sources:
    - path: ships_log.jsonl
      eval_rows: 4
  max_seq_length: 256
train:
  epochs: 2
  global_batch_sequences: 2
  learning_rate: 1e-4
