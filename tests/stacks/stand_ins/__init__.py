"""For each stack, its imports and what lets it run on a CPU. None of it knows of zeroband."""
