"""Capture and restore the state of a torch model, its optimizer, and the hooks that run beside them."""
