"""The drill: run an unchanged job for a few steps, with and without kills, and name what differs. Start at ``run``."""
