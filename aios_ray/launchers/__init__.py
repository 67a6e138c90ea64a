"""Starting training workers, and restarting them. `protocol.py` says what a launcher does."""
