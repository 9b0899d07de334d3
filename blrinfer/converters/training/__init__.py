"""Gradient descent on fitted tiles: block-wise reconstruction, and end-to-end distillation."""
