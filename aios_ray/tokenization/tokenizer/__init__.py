"""From a job's tokenizer settings to the files that workers load without transformers."""
