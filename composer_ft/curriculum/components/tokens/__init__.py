"""Turn text and rows into tokens, keep those in the cache, and make samples and batches of them."""
