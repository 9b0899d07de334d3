"""The BLAST layer's product."""
