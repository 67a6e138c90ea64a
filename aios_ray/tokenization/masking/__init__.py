"""The loss mask: which characters of a rendered conversation are the assistant's."""
