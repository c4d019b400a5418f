"""A run's records as charts, for the dashboard and for `hogwild report`."""
