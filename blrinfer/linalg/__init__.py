"""TLR matrices for general use, and their products."""
