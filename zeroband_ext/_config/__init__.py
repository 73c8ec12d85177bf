"""Settings and logging. Nothing here imports torch or the core."""
