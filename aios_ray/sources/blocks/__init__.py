"""AI-OS's layout for a directory dataset: `raw/`, `block_N/samples.txt` and `dataset_info.json`."""
