"""The main job: prepare, then train. Each module is one command without its printing."""
