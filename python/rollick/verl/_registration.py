"""Enters Rollick in verl's two registries, once something else has imported them.

Every `import verl` loads the plug-ins. Importing the registries then would add hundreds of modules
to every process, before later plug-ins have had their turn.
"""

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from .._log import logger

_PACKAGE = "verl.workers.rollout"


def register() -> None:
    if _PACKAGE in sys.modules:
        _enter()
    else:
        sys.meta_path.insert(0, _Watcher())


def _enter() -> None:
    try:
        from verl.workers.rollout.base import _ROLLOUT_REGISTRY
        from verl.workers.rollout.replica import RolloutReplicaRegistry

        RolloutReplicaRegistry.register("rollick", _replica_class)
        _ROLLOUT_REGISTRY["rollick", "async"] = "rollick.verl._rollout.RollickRollout"
    except Exception as error:
        # This runs inside the imports of users who chose another rollout.
        logger.warning("rollout.name=rollick does not work with this version of verl: %r", error)


def _replica_class() -> type:
    from ._replica import RollickReplica

    return RollickReplica


class _Watcher:
    """An import finder that leaves the finding to the others, and adds a step to the loading."""

    def __init__(self) -> None:
        self._is_searching = False

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name != _PACKAGE or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec and spec.loader:
            loader: Any = _ThenEnter(spec.loader)
            spec.loader = loader
        return spec


class _ThenEnter:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        _enter()
