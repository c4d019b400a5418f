"""The lab server: a queue of jobs, its API and dashboard, and the client that the commands use."""
