"""What most commands do, without their printing. Start with `train.py`, which is the main job."""
