"""Show the watchdog that long work without any event, such as a replay of the data, is moving."""

ticks = 0


def tick() -> int:
    """Count one piece of work, and return 1, so that a caller can sum the pieces."""
    global ticks
    ticks += 1
    return 1
