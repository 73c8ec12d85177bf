"""Small adapters, for what a training stack keeps where no general rule can find it."""
