"""A stage as one persistent, warp-specialized kernel for Hopper, in Triton's Gluon dialect."""
