"""From samples to rows: tokenizers, templates and labels."""
