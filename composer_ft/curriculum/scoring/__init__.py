"""``composer-ft eval``: ``run_scores`` picks checkpoints, ``restored`` brings one back, and ``scorer`` evaluates it."""
