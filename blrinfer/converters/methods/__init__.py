"""The maths of fitting, pruning and quantizing one layer."""
