"""Measuring models: perplexity, divergence, timing and the roofline."""
