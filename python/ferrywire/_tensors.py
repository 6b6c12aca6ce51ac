"""What a `state_dict` does not say outright: a `DTensor`'s shard, and memory that has moved."""

from __future__ import annotations

import gc
import sys
from _weakref import ref

from ._pinning import is_instance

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
        self._slots: list[tuple[str, ref[Any], str, str, bool, object]] = []

    def start(self) -> None:
        self._memories = [_memory_of(tensor) for _, tensor in self.tensors]
        pairs = zip(self.tensors, self._memories, strict=True)
        names = {it[0]: name for (name, _), it in pairs if isinstance(it, tuple) and it[0]}
        # A state_dict is detached: when its model's weights move, it keeps the old memory.
        for module, table, key, tensor in _weights_of_all_modules() if names else ():
            memory = _memory_of(tensor)
            if isinstance(memory, tuple) and memory[0] in names:
                slot = (names[memory[0]], ref(module), table, key, _is_dtensor(tensor), memory)
                self._slots.append(slot)

    def first_moved(self) -> str | None:
        for (name, tensor), memory in zip(self.tensors, self._memories, strict=True):
            if _memory_of(self._dict.get(name, tensor)) != memory:
                return name
        for name, module, table, key, is_sharded, memory in self._slots:
            tensor = getattr(module(), table, {}).get(key)
            # FSDP puts a gathered weight in its shard's place for a while.
            is_comparable = tensor is not None and _is_dtensor(tensor) == is_sharded
            if is_comparable and _memory_of(tensor) != memory:
                return name
        return None


def _memory_of(tensor: Any) -> object:
    """Only PyTorch gives a tensor other memory, so any other array stands for its own."""
    if not is_instance(tensor, "torch", "Tensor"):
        return id(tensor)
    tensor = getattr(tensor, "_local_tensor", tensor)
    try:
        return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
    except (RuntimeError, ValueError):  # It is sparse, or a lazy module's.
        return None


def _weights_of_all_modules() -> Iterator[tuple[Any, str, str, Any]]:
    kind = getattr(sys.modules.get("torch.nn"), "Module", ())
    # `isinstance` would run the code of proxies that pose as another class.
    for module in [it for it in gc.get_objects() if issubclass(type(it), kind)]:
        for table in ("_parameters", "_buffers"):
            for key, tensor in list(vars(module).get(table, {}).items()):
                yield module, table, key, tensor
