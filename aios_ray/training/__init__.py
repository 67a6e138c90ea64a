"""The model, the loop, checkpoints and export. All of it needs only a process group, never Ray."""
