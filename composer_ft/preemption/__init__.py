"""The sources of a request to stop. They only set flags: the ranks act on them together, at a safe point."""
