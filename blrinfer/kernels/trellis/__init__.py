"""Kernels for trellis-coded layers, which decode inside the product."""
