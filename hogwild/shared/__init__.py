"""The memory that a run's processes share, and the ways they agree without locks."""
