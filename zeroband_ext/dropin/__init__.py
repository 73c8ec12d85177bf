"""The hooks and patches that make an unchanged script train in a run."""
