"""Records: how they are aggregated, written, sent and merged."""
