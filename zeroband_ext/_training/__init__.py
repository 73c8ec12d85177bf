"""Rounds on a model: from torch parameters to the core and back."""
