"""``composer-ft eval``: ``follow`` picks checkpoints, ``restored`` brings one back, and ``scorer`` evaluates it."""
