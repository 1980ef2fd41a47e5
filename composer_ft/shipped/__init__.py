"""What the algorithms and callbacks that Composer ships need in order to resume exactly."""
