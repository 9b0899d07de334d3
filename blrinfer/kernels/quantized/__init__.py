"""The product of a layer whose factors are in 8 or 4 bits."""
