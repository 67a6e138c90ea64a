"""Where tasks run: in this process, on a pool of processes, or on Ray Data."""
