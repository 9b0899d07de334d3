"""Giving one model methods of its own, in place of its class's."""

import weakref
from typing import Any, ClassVar


def shallow_copy(model: Any) -> Any:
    """Return a copy that shares the model's modules, and has its class's methods. `copy.copy` fails under FSDP."""
    shallow = object.__new__(type(model))
    for name, value in vars(model).items():
        if not isinstance(getattr(value, "__self__", None), OwnMethods):
            vars(shallow)[name] = value
    return shallow


class OwnMethods:
    """The methods in `NAMES`. They refer to their model weakly, since with a cycle `del model` would free no memory."""

    NAMES: ClassVar[tuple[str, ...]]

    def __init__(self, model: Any, shallow: Any, state: Any) -> None:
        # In `load(...).generate(...)` the model is gone before the call, and its shallow copy serves.
        self._model, self._shallow, self.state = weakref.ref(model), shallow, state

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.model, self._shallow, self.state)

    @property
    def model(self) -> Any:
        model = self._model()
        return self._shallow if model is None else model

    @classmethod
    def give_to(cls, model: Any, state: Any = None) -> Any:
        """Set the methods on the model, and return it. `state` is theirs to use."""
        methods = cls(model, shallow_copy(model), state)
        for name in cls.NAMES:
            setattr(model, name, getattr(methods, name))
        return model
