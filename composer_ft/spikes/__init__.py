"""The decisions of ``SpikeGuard``. They follow from each step's loss and gradient norm, and from nothing else."""
