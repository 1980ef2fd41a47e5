"""Helpers for plain torch. Nothing here imports Composer."""
