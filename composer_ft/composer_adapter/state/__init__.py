"""Turn Composer's ``State`` into a snapshot, and back."""
