# Goes on with pre-training, on a directory of text files with one sample a line.
# The first run moves those files into stories/raw/, and writes blocks beside it.
model:
  name_or_path: HuggingFaceTB/SmolLM2-135M
data:
  sources:
    - path: ~/datasets/stories
      eval_rows: 100
  max_seq_length: 1024   # a longer text is split, and loses no token
train:
  learning_rate: 1e-4
  schedule: cosine
