"""The `zeroband` command."""
