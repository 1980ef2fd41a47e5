"""Crash-safe checkpoints: what to capture, how to commit it, and what to keep."""
