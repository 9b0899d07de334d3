"""Rate-distortion allocation of ranks, codecs and MLP widths. It needs spectra, and no weights."""
