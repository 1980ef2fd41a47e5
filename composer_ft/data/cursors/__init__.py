"""One cursor for each way to put a loader back where it was."""
