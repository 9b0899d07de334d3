"""Compressed layers, their place in a transformers model, and checkpoints."""
