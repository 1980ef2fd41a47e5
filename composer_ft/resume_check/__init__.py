"""Every restart checks itself: it compares the steps that it redoes with a record of their first pass."""
