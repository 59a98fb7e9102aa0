"""The coordinator's decisions. Nothing here waits, and the time is always an argument."""
