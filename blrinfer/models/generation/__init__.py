"""Generating text: prompts, one streamed completion, a chat, and decoding from a CUDA graph."""
