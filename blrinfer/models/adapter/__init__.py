"""Model adapters, which present a tower of any model as a chain of blocks that can run one at a time.

A *sample* is a window of tokens, or one example input of any other model. A *stream* is a list of the hidden states
at one place in the chain, one for each sample. Samples are named by their indices, or *ids*.
"""

from blrinfer.models.adapter.blockwise import ModelAdapter, Stream
from blrinfer.models.adapter.probing import adapter_type, obstacle_to_blockwise, require_blockwise
from blrinfer.models.adapter.whole import WholeModelAdapter

__all__ = ["ModelAdapter", "Stream", "WholeModelAdapter", "adapter_type", "obstacle_to_blockwise", "require_blockwise"]
