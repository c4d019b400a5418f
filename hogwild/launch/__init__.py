"""Starting and supervising a run. Imports nothing, since the server uses its leases without torch."""
