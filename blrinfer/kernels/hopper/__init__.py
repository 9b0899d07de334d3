"""Kernels for Hopper, in Triton's Gluon dialect: a stage of any layer, and a whole Monarch layer."""
