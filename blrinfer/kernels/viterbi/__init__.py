"""The search for the best path through a bitshift trellis, which the converter runs to encode a weight."""
