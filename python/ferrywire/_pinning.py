"""Stops NumPy, PyTorch and ctypes from moving registered memory. None of them is imported here."""

from __future__ import annotations

import os
import sys
from _thread import RLock
from _weakref import ref

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


class Hold:
    """Keeps an object's memory alive and in place, until the hold itself is dropped."""

    def __init__(self, array: object) -> None:
        self.array = array
        self._kept: list[object] = []
        self._pins: list[_Pin] = []
        # A view does not stop the owner of its memory from freeing it.
        waiting = [array]
        seen = set()
        while waiting:
            owner = waiting.pop()
            if owner is not None and id(owner) not in seen:
                seen.add(id(owner))
                self.keep(owner)
                waiting += self._guard(owner)

    def keep(self, thing: object) -> None:
        """Keep one more object alive for as long."""
        self._kept.append(thing)

    def _guard(self, owner: Any) -> list[object]:
        """Guard one object, and give those whose memory it may be a view of."""
        if is_instance(owner, "torch", "Tensor"):
            return [owner.untyped_storage()]
        if is_instance(owner, "torch", "UntypedStorage"):
            if owner.nbytes():
                self._pin(_StoragePin, owner)
            return []
        if is_instance(owner, "numpy", "ndarray"):
            # Even with refcheck=False, NumPy does not resize an array that has a weak reference.
            self.keep(ref(owner))
            return [owner.base]
        if hasattr(type(owner), "_b_needsfree_"):
            if owner._b_needsfree_ or id(owner) in _pins:
                self._pin(_CtypesPin, owner)
                return []
            kept = owner._objects
            return [owner._b_base_, *(kept.values() if isinstance(kept, dict) else [kept])]
        try:
            # A bytearray, an array.array or an mmap stays as it is while it has a view.
            view = memoryview(owner)
        except Exception:  # noqa: BLE001 - each GPU library refuses in its own way.
            # NumPy's stride tricks put an object of their own between two arrays.
            return [getattr(owner, "__dict__", {}).get("base")]
        self.keep(view)
        return [view.obj]

    def _pin(self, kind: Callable[[Any], _Pin], owner: object) -> None:
        with _lock:
            pin = _pins.get(id(owner))
            if pin is None:
                pin = _pins[id(owner)] = kind(owner)
            pin.holds += 1
            pin.process = os.getpid()
            self._pins.append(pin)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if is_finalizing():
            return
        # First, so that a storage does not count these among its views.
        self.array = None
        self._kept.clear()
        with _lock:
            for pin in self._pins:
                pin.holds -= 1
                if pin.holds == 0:
                    del _pins[id(pin.owner)]
                    pin.undo()


class _Pin:
    """A change to the owner of some memory, which all the holds on that owner share."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner
        self.holds = 0
        self.process = 0  # The one that took the latest hold.

    def undo(self) -> None:
        raise NotImplementedError


class _CtypesPin(_Pin):
    """`ctypes.resize` ignores views, but refuses an object that does not own its memory."""

    def __init__(self, owner: Any) -> None:
        super().__init__(owner)
        ctypes = sys.modules["ctypes"]
        # The flag is read-only from Python. It follows the object's header and its data pointer.
        pointer_at = id(owner) + object.__basicsize__
        if ctypes.c_void_p.from_address(pointer_at).value != ctypes.addressof(owner):
            raise TypeError("this Python's ctypes objects cannot be pinned; use a bytearray")
        self._owns = ctypes.c_int.from_address(pointer_at + ctypes.sizeof(ctypes.c_void_p))
        self._owns.value = 0

    def undo(self) -> None:
        self._owns.value = 1


class _StoragePin(_Pin):
    """Makes the calls that would move a PyTorch storage raise."""

    def __init__(self, storage: Any) -> None:
        super().__init__(storage)
        self._torch = sys.modules["torch"]
        self._keeper = None
        if storage.device.type == "cpu" and not storage.is_shared():
            self._make_unresizable()
        # A storage has one Python object, so every tensor that shares it meets these.
        self._refused = ["resize_", "_resize_with_addr_", "_swap_data_ptr_"]
        self._refused += _sharing_that_moves(storage)
        for method in self._refused:
            setattr(storage, method, self._refusal(method))

    def _refusal(self, method: str) -> Callable[..., Any]:
        def refuse(*arguments: Any, **keywords: Any) -> Any:
            # No peer reaches a forked child's copy, and a DataLoader's worker may send it.
            if os.getpid() != self.process:
                return getattr(type(self.owner), method)(self.owner, *arguments, **keywords)
            raise RuntimeError(
                "this tensor is registered with ferrywire, and resizing it or moving it to shared "
                "memory would free what peers use: do that before registering it, or after close"
            )

        return refuse

    def _make_unresizable(self) -> None:
        """Stop what resizes from C++, as `Tensor.resize_` and `out=` do."""
        storage = self.owner
        whole = self._torch.empty(0, dtype=self._torch.uint8, device="cpu").set_(storage)
        # PyTorch tracks the streams that use page-locked memory through its owner.
        if hasattr(storage, "_swap_data_ptr_") and not whole.is_pinned():
            del whole
            # The memory passes to a keeper, and the storage becomes a slice of that. Its address
            # is the same throughout, as other threads may be using it.
            self._keeper = self._alias()
            storage._swap_data_ptr_(self._keeper)
            storage._swap_data_ptr_(self._keeper[:])
            self._views = self._count_views()
        else:
            try:
                whole.numpy()  # A storage that NumPy has seen stays unresizable for ever.
            except RuntimeError:
                pass  # NumPy is not installed.

    def _alias(self) -> Any:
        storage = self.owner
        construct = self._torch._C._construct_storage_from_data_pointer
        return construct(storage.data_ptr(), storage.device, storage.nbytes())

    def _count_views(self) -> int:
        return int(self._torch._C._storage_Use_Count(self.owner._cdata))

    def undo(self) -> None:
        storage = self.owner
        for method in self._refused:
            delattr(storage, method)
        if self._keeper is None or self._keeper.data_ptr() != storage.data_ptr():
            return
        # A newer view may be NumPy's, which relies on the storage staying unresizable.
        if self._count_views() <= self._views:
            # By way of an alias, or the keeper would end up holding its own slice.
            storage._swap_data_ptr_(self._alias())
            storage._swap_data_ptr_(self._keeper)


def _sharing_that_moves(storage: Any) -> list[str]:
    """PyTorch has two kinds of shared memory, and moves a storage that is not of the kind asked."""
    by_descriptor = "_share_fd_cpu_"
    by_name = "_share_filename_cpu_"
    if storage.device.type != "cpu":
        return []
    if not storage.is_shared():
        return [by_descriptor, by_name]
    try:
        storage._get_shared_fd()
    except RuntimeError:
        return [by_descriptor]
    return [by_name]


def is_instance(thing: object, module: str, name: str) -> bool:
    """Whether it is of that module's class. A module that is not imported has no instances."""
    return isinstance(thing, getattr(sys.modules.get(module), name, ()))


def _renew_lock() -> None:
    global _lock
    _lock = RLock()


_pins: dict[int, _Pin] = {}
_lock = RLock()
os.register_at_fork(after_in_child=_renew_lock)
