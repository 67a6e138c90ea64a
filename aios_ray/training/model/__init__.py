"""The model that is trained: loading it, adding LoRA adapters, and exporting it."""
