"""What a script's modules and tensors are on this rank, apart from any run."""
