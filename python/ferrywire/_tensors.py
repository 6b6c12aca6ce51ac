"""What a `state_dict` does not say outright: a `DTensor`'s shard, and memory that has moved."""

from __future__ import annotations

import gc
import sys
from _weakref import ref

from ._pinning import is_instance
from ._streams import is_torch_on_gpu

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping
    from typing import Any

    # The whole's shape, and the index of the first element.
    Place = tuple[tuple[int, ...], tuple[int, ...]]


def unwrap(tensor: Any) -> tuple[Any, Place | None, int | None]:
    """Give the array with the memory, where that lies in a whole, and its allocation's id."""
    place = None
    if _is_dtensor(tensor):
        tensor, place = _shard_of(tensor)
    if is_instance(tensor, "torch", "Tensor"):
        is_dense = tensor.layout == sys.modules["torch"].strided and not tensor.is_meta
        return tensor, place, tensor.untyped_storage().data_ptr() if is_dense else None
    if is_instance(tensor, "numpy", "ndarray"):
        return tensor, None, id(tensor if tensor.base is None else tensor.base)
    return tensor, None, None


def _is_dtensor(tensor: object) -> bool:
    return is_instance(tensor, "torch.distributed.tensor", "DTensor")


def _shard_of(tensor: Any) -> tuple[Any, Place]:
    held = [_held_along(tensor, axis) for axis in range(tensor.ndim)]
    shape = tuple(len(indices) for indices in held)
    local = tensor._local_tensor
    if any(placement.is_partial() for placement in tensor.placements):
        raise ValueError("it is a partial DTensor, whose ranks hold only terms of its values")
    if 0 in shape and local.numel() == 0:
        local = local.new_empty(shape)
    if local.shape != shape:
        raise ValueError(f"its placements give this rank {shape}, not {tuple(local.shape)}")
    return local, (tuple(tensor.shape), tuple(indices.start for indices in held))


def _held_along(tensor: Any, axis: int) -> range:
    """Split the indices of one dimension as the placements split the tensor."""
    mesh = tensor.device_mesh
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return range(0)
    indices = sys.modules["torch"].arange(tensor.shape[axis], device="cpu")
    indices = indices.view([-1 if other == axis else 1 for other in range(tensor.ndim)])
    for mesh_axis, placement in enumerate(tensor.placements):
        if getattr(placement, "dim", None) in (axis, axis - tensor.ndim):
            chunks, _ = placement._split_tensor(indices, mesh.size(mesh_axis), with_padding=False)
            indices = chunks[coordinate[mesh_axis]]
    indices = indices.flatten()
    if not (indices.diff() == 1).all():
        raise ValueError(f"this rank holds separate stretches of its dimension {axis}")
    return range(int(indices[0]), int(indices[-1]) + 1) if len(indices) else range(0)


class Watch:
    """Notices when the program's tensors are no longer the memory that was registered."""

    def __init__(self, tensors: Mapping[str, Any]) -> None:
        # Any other mapping may make a new tensor each time that it is asked.
        self._dict = tensors if isinstance(tensors, dict) else {}
        self.tensors = list(tensors.items())
        self._memories: list[object] = []
        self._slots: list[_Slot] = []

    def start(self) -> None:
        self._memories = [_memory_of(tensor) for _, tensor in self.tensors]
        pairs = zip(self.tensors, self._memories, strict=True)
        # By storage, as a registered view may start anywhere in a weight.
        names = {it[0]: name for (name, _), it in pairs if isinstance(it, tuple) and it[0]}
        # A state_dict is detached: when its model's weights move, it keeps the old memory.
        for module, root in _modules_with_their_roots() if names else ():
            for table, key, tensor in _weights_of(module):
                memory = _memory_of(tensor)
                if isinstance(memory, tuple) and memory[0] in names:
                    self._slots.append(_Slot(names[memory[0]], root, module, table, key))

    def first_moved(self) -> str | None:
        for (name, tensor), memory in zip(self.tensors, self._memories, strict=True):
            if _memory_of(self._dict.get(name, tensor)) != memory:
                return name
        return next((slot.name for slot in self._slots if slot.has_moved()), None)

    def finish_copies(self, stream: Any) -> None:
        """Wait for PyTorch's copies into page-locked tensors, which run on a GPU's stream."""
        if stream is False or not is_torch_on_gpu():
            return
        tensors = (_local(it) for _, it in self.tensors if is_instance(it, "torch", "Tensor"))
        if any(tensor.is_cpu and tensor.is_pinned() for tensor in tensors):
            cuda = sys.modules["torch"].cuda
            stream = cuda.current_stream() if stream is None else stream
            # A bare handle has no such method, and waiting for the whole GPU covers it.
            getattr(stream, "synchronize", cuda.synchronize)()


class _Slot:
    """Where a model keeps a weight that is registered."""

    def __init__(self, name: str, root: Any, module: Any, table: str, key: str) -> None:
        self.name, self._root = name, ref(root)
        self._module, self._table, self._key = ref(module), table, key
        tensor = vars(module)[table][key]
        self._is_sharded, self._memory = _is_dtensor(tensor), _memory_of(tensor)

    def has_moved(self) -> bool:
        if (module := self._module()) is None:
            # A state_dict may outlive its whole model.
            return (root := self._root()) is not None and not self._find_in(root)
        # A TorchScript module's tables have no `get`.
        table = vars(module)[self._table]
        tensor = table[self._key] if self._key in table else None  # noqa: SIM401
        # FSDP puts a gathered weight in its shard's place for a while.
        is_comparable = tensor is not None and _is_dtensor(tensor) == self._is_sharded
        return is_comparable and _memory_of(tensor) != self._memory

    def _find_in(self, root: Any) -> bool:
        """A layer that has replaced this one may have taken its weight over."""
        for module in root.modules():
            for table, key, tensor in _weights_of(module):
                if _memory_of(tensor) == self._memory:
                    self._module, self._table, self._key = ref(module), table, key
                    return True
        return False


def _local(tensor: Any) -> Any:
    return getattr(tensor, "_local_tensor", tensor)


def _memory_of(tensor: Any) -> object:
    """Only PyTorch gives a tensor other memory, so any other array stands for its own."""
    if not is_instance(tensor, "torch", "Tensor"):
        return id(tensor)
    tensor = _local(tensor)
    try:
        address = tensor.data_ptr()
        storage = address and address - tensor.storage_offset() * tensor.element_size()
        return storage, address, tensor.dtype, tensor.shape, tensor.stride()
    except (RuntimeError, ValueError):  # It is sparse, or a lazy module's.
        return None


def _modules_with_their_roots() -> Iterator[tuple[Any, Any]]:
    """Every module of the process, each with the outermost one that it is part of."""
    kind = getattr(sys.modules.get("torch.nn"), "Module", ())
    # `isinstance` would run the code of proxies that pose as another class.
    modules = [it for it in gc.get_objects() if issubclass(type(it), kind)]
    parents = {id(child): it for it in modules for _, child in _entries(it, "_modules")}
    for module in modules:
        root, seen = module, set()
        while id(root) in parents and id(root) not in seen:
            seen.add(id(root))
            root = parents[id(root)]
        yield module, root


def _weights_of(module: Any) -> Iterator[tuple[str, str, Any]]:
    for table in ("_parameters", "_buffers"):
        for key, tensor in _entries(module, table):
            yield table, key, tensor


def _entries(module: Any, table: str) -> list[tuple[str, Any]]:
    return list(vars(module).get(table, {}).items())
