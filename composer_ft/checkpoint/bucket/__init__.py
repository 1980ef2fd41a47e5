"""Object stores, through obstore. Nothing here needs torch."""
