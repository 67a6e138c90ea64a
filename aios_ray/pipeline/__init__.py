"""What each command does, without its printing. Start with `train.py`, which is the main job."""
