"""Put the training data back where a checkpoint was taken."""
