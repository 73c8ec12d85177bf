"""One rank's connection to a run. Nothing here imports torch."""
