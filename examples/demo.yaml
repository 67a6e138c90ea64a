# Teaches a small model to answer as a ship's log. The examples are model-written.
name: demo
model:
  name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  sources:
    - path: ships_log.jsonl
      eval_rows: 4
  max_seq_length: 256
train:
  max_steps: 16
  global_batch_sequences: 1
  learning_rate: 2e-4
