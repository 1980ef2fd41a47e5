"""Make Composer's loggers and its progress bar carry on across restarts, as one run."""
