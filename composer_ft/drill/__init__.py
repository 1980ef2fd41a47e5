"""Run a user's unchanged job shortened, straight and killed, and say where the two part."""
