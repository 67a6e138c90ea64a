"""From text to token ids, on `tokenizers` or on a faster library that agrees with it."""
