"""Hugging Face models: building the network, and running it on plain tokens, conversations and pairs."""
