"""Click prediction from a history of events, with the time-based sequence model (TBSM)."""
