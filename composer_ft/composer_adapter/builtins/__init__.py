"""What Composer's built-in algorithms and callbacks need in order to resume exactly."""
