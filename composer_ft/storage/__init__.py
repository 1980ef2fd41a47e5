"""Checkpoint files in a folder or an object store: commit, find, verify and delete them. Nothing here imports torch.

``commit`` writes a checkpoint, and ``store`` does the rest. Both use a ``backend``, which ``registry`` chooses.
"""
