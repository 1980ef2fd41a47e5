"""Read and check a curriculum file. Nothing here imports torch."""
