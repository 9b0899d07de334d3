"""Compressing one block: its working copy, the fit of its layers, and their trellis coding."""
