"""Recovering lost quality by distillation from the dense model, with every layout kept as it is."""
