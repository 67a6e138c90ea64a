# All weights of an 8B model, on 4 pods of 8 H100s, which is what the chart's default values allow.
# The model is gated: put HF_TOKEN in the Secret that the chart's envFromSecret names.
model:
  name_or_path: meta-llama/Llama-3.1-8B
tokenizer:
  chat_template: tulu
  add_bos: true
data:
  sources:
    - path: hf://allenai/tulu-3-sft-mixture
      eval_rows: 1000
train:
  workers: 32
  strategy: fsdp
  epochs: 2
  global_batch_sequences: 64
  learning_rate: 1e-5
cluster:
  dedicated: true   # the job is retried if its head is lost, and outlives a `helm upgrade`
