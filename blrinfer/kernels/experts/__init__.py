"""The experts of a mixture as grouped launches of the trellis kernels, routed on the device."""
