"""Kernels that call cuBLAS directly."""
