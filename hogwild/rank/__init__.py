"""What runs inside a run's child processes."""
