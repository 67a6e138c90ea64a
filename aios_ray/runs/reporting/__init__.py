"""What people read of a run: the HTML report, the model card and experiment trackers."""
