"""The record of a run's fits, and the pure decision to skip, resume or start one. Nothing here imports torch."""
