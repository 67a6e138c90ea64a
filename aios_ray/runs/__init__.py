"""What a run stores: its pinned settings, checkpoints, metrics and report. Nothing here needs torch."""
