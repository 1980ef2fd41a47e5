"""``rank_invariant=True``: train and evaluate so that no bit depends on the number of ranks."""
