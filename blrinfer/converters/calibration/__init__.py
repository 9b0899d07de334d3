"""What the converter learns from data: inputs, Hessians and Fisher matrices, and each tile's sensitivity."""
