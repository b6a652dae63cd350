"""The checks and statistics of `s2anet check`."""
