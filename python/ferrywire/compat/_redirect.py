"""Makes the originals' imports resolve to the drop-ins, for `ferrywire run --compat`.

This runs at the start of every interpreter under that command, so it imports little.
"""

from __future__ import annotations

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec

from .._native import drop_ins

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from types import ModuleType

# The `nixl` package forwards to whichever of the others is installed.
_NIXL_PACKAGES = ("nixl", "nixl_cu12", "nixl_cu13", "nixl_rocm")
_REPLACED = {
    "mooncake.engine": "mooncake",
    "mori.io": "mori",
    "mori.io.engine": "mori",
    **{f"{package}._api": "nixl" for package in _NIXL_PACKAGES},
    **{f"{package}._bindings": "nixl._bindings" for package in _NIXL_PACKAGES},
}
# These are supplied only where no original is installed. MORI's other parts need their `mori.cpp`.
_SUPPLIED = {
    "mooncake": None,
    "mori": None,
    "mori.cpp": "mori",
    "mori.ops": "mori._absent",
    "mori.shmem": "mori._absent",
    "nixl": "nixl",
    "nixl_rocm": "nixl",
}


def _library_of(module: str) -> str:
    package = module.partition(".")[0]
    return "nixl" if package in _NIXL_PACKAGES else package


class _Redirector:
    def __init__(self) -> None:
        self._fault: str | None = None
        try:
            self._libraries = drop_ins()
        except ValueError as error:
            # Servers take a failed import for an absent library, and would hide the cause.
            print(f"ferrywire: {error}", file=sys.stderr)
            self._fault = str(error)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _REPLACED and name not in _SUPPLIED:
            return None
        if self._fault is not None:
            raise ImportError(self._fault, name=name)
        if _library_of(name) not in self._libraries:
            return None
        finders = (finder for finder in sys.meta_path if finder is not self)
        specs = (finder.find_spec(name, path) for finder in finders if hasattr(finder, "find_spec"))
        original = next(filter(None, specs), None)
        if original is not None and name in _SUPPLIED:
            return original
        spec = ModuleSpec(name, self, origin="ferrywire.compat")  # type: ignore[arg-type]
        if "." not in name or name == "mori.io":
            # The rest of a replaced package is still found where it is installed.
            folders = original.submodule_search_locations if original else None
            spec.submodule_search_locations = list(folders or ())
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        source = _REPLACED.get(module.__name__) or _SUPPLIED[module.__name__]
        if source == "nixl._bindings":
            # `nixl_agent` finds `nixlAgent` in this very module, where callers may replace it.
            sys.modules[module.__name__] = import_module(f"ferrywire.compat.{source}")
        elif source is not None:
            names = vars(import_module(f"ferrywire.compat.{source}"))
            public = names.get("__all__") or [name for name in names if not name.startswith("_")]
            vars(module).update({name: names[name] for name in public}, __doc__=names["__doc__"])
        if module.__name__ == "mori":
            vars(module)["__getattr__"] = _part_of_mori


def _part_of_mori(name: str) -> ModuleType:
    """`import mori` alone gives access to its parts."""
    if f"mori.{name}" not in _REPLACED | _SUPPLIED:
        raise AttributeError(f"module 'mori' has no attribute {name!r}")
    return import_module(f"mori.{name}")


def install() -> None:
    """Replace the libraries that `FERRYWIRE_COMPAT` names."""
    if not any(isinstance(finder, _Redirector) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Redirector())
