"""Triton kernels that run on any card from Ampere on. They also serve decoding on Hopper."""
