"""transformers' own server, as a program that has imported blrinfer.

The server may load its model in a process that it spawns. That imports this module again, and so loads in the same way.
"""

import os
import sys
from typing import Any

from transformers import PreTrainedModel
from transformers.cli.transformers import app

from blrinfer.errors import BlrinferError
from blrinfer.integrations.peft.adapters import with_adapter
from blrinfer.integrations.serving import ADAPTER_VARIABLE
from blrinfer.models.checkpoint.schema import METHOD, quantization_method
from blrinfer.models.checkpoint.verify import verify, weight_files
from blrinfer.progress import say

_usual_load = PreTrainedModel.from_pretrained.__func__


def _load(kind: type, *arguments: Any, **options: Any) -> Any:
    model = _usual_load(kind, *arguments, **options)
    if quantization_method(model.config) == METHOD:
        verify(weight_files(model.hf_quantizer.folder), required=False)
    return with_adapter(model, os.environ.get(ADAPTER_VARIABLE) or None)


if __name__ in ("__main__", "__mp_main__"):
    PreTrainedModel.from_pretrained = classmethod(_load)

if __name__ == "__main__":
    try:
        app(prog_name="transformers")
    except BlrinferError as error:
        say(f"error: {error}")
        sys.exit(1)
