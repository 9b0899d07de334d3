"""Registering the plug-ins with transformers and peft, without importing either before the user does."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType

# Each plug-in registers itself when it is imported, which it can be once its library has loaded this module.
_PLUGINS = {
    "transformers.quantizers.auto": "blrinfer.integrations.transformers.plugin",
    "peft": "blrinfer.integrations.peft.plugin",
}


class _ImportHook(MetaPathFinder):
    """An import hook that imports a plug-in as soon as the module that it waits for has been imported."""

    def __init__(self, awaited: str, plugin: str) -> None:
        self._awaited, self._plugin, self._searching = awaited, plugin, False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._awaited or self._searching:
            return None
        # The hook stays in place, since transformers looks for peft long before anything imports it.
        self._searching = True
        try:
            spec = find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                import_module(self._plugin)

            spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec


def register_plugins() -> None:
    for awaited, plugin in _PLUGINS.items():
        if sys.modules.get(awaited) is not None:
            import_module(plugin)
        else:
            sys.meta_path.insert(0, _ImportHook(awaited, plugin))
