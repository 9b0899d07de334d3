"""The plug-in that lets transformers load, save and upload a compressed model."""
