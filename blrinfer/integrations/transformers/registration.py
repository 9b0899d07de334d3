"""Registering the plug-in with transformers, without importing transformers before the user does."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType

_REGISTRY = "transformers.quantizers.auto"
_PLUGIN = "blrinfer.integrations.transformers.plugin"  # registers itself when imported


class _RegistryImportHook(MetaPathFinder):
    """An import hook that imports the plug-in as soon as transformers has imported its registry of quantizers."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != _REGISTRY:
            return None
        sys.meta_path.remove(self)
        spec = find_spec(name)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                import_module(_PLUGIN)

            spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec


def register_with_transformers() -> None:
    if _REGISTRY in sys.modules:
        import_module(_PLUGIN)
    else:
        sys.meta_path.insert(0, _RegistryImportHook())
