"""What a compressed matrix is: its layout, packing and validation. Plain torch."""
