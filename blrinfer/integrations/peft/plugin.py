"""The peft plug-in. peft has no registry for other libraries' layers, so importing this wraps three of its methods.

They behave as before for any model that blrinfer did not compress.
"""

from functools import wraps
from typing import Any

from peft.tuners.tuners_utils import BaseTuner

from blrinfer.models.layers import NEURON_ORDER
from blrinfer.models.linear import CompressedLinear


def _is_compressed(model: Any) -> bool:
    return any(isinstance(module, CompressedLinear) or hasattr(module, NEURON_ORDER) for module in model.modules())


def _injecting(inject: Any) -> Any:
    @wraps(inject)
    def inject_adapter(tuner: Any, model: Any, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
        if not _is_compressed(model):
            return inject(tuner, model, adapter_name, *args, **kwargs)
        # Imported late, so that a release of peft that is too old for this still works on other models.
        from blrinfer.integrations.peft.injection import as_dense

        with as_dense(model, tuner.peft_config[adapter_name], adapter_name):
            return inject(tuner, model, adapter_name, *args, **kwargs)

    return inject_adapter


def _merging(merge: Any) -> Any:
    @wraps(merge)
    def merge_or_refuse(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_compressed(tuner):
            from blrinfer.integrations.peft.layers import check_mergeable

            check_mergeable(tuner)  # now, or peft would merge the dense layers that come before the first refusal
        return merge(tuner, *args, **kwargs)

    return merge_or_refuse


BaseTuner.inject_adapter = _injecting(BaseTuner.inject_adapter)
for _name in ("merge_adapter", "merge_and_unload"):
    if hasattr(BaseTuner, _name):
        setattr(BaseTuner, _name, _merging(getattr(BaseTuner, _name)))
