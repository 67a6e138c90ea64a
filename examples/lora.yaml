# Adapters on a 7B model, for one GPU. The result has them merged in, and alone in model/adapter/.
model:
  name_or_path: Qwen/Qwen2.5-7B-Instruct
  lora: {rank: 16, dropout: 0.05}
data:
  sources:
    - path: ships_log.jsonl
      eval_rows: 4
  max_seq_length: 2048
train:
  epochs: 3
  packing: false   # so few rows would fill one sequence, and make an epoch one step
  learning_rate: 2e-4
