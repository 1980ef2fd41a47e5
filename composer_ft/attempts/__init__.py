"""The history of a run's attempts, and the commands that look at a run's folder. Nothing here imports torch.

An attempt is one launch of the job. Its ``recorder`` writes a ``record``, from which ``summary`` works out the status.
"""
