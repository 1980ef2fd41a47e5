"""What a run's folder tells of its past. Nothing here needs torch, unless it is asked to load."""
