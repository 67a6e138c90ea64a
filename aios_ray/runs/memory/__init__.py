"""How much memory training takes, which micro-batch size fits, and what to do when none does."""
