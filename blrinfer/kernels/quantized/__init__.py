"""Reading factors in 8 or 4 bits on a GPU."""
