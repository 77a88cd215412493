"""Extends a module that is slow to import only once somebody else imports it."""

import sys
from collections.abc import Callable
from typing import Any


def after_import(module: str, action: Callable[[], object]) -> None:
    if module in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _Finder(module, action))


class _Finder:
    """Finds the module as the other finders do, and then stands in for its loader."""

    def __init__(self, module: str, action: Callable[[], object]) -> None:
        self._module, self._action = module, action
        self._loader: Any = None

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != self._module:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                self._loader, spec.loader = spec.loader, self  # type: ignore[assignment]
                return spec
        return None

    def create_module(self, spec: Any) -> Any:
        return self._loader.create_module(spec)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        # Not in place, as another thread may be going through the list.
        sys.meta_path = [each for each in sys.meta_path if each is not self]
        self._action()
