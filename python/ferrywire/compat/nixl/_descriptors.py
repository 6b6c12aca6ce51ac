"""Descriptor lists from the forms that NIXL takes: tuples, integer arrays and tensors."""

from typing import Any, TypeVar

from ._errors import UnknownName, nixlInvalidParamError, nixlNotSupportedError
from ._lists import (
    BLK_SEG,
    DRAM_SEG,
    FILE_SEG,
    OBJ_SEG,
    VRAM_SEG,
    nixl_mem_t,
    nixlRegDList,
    nixlXferDList,
)

List = TypeVar("List", nixlRegDList, nixlXferDList)
MEMORY_TYPES = {
    "DRAM": DRAM_SEG,
    "VRAM": VRAM_SEG,
    "FILE": FILE_SEG,
    "BLOCK": BLK_SEG,
    "OBJ": OBJ_SEG,
    "cpu": DRAM_SEG,
    "cuda": VRAM_SEG,
}


def memory_type(name: str | None) -> nixl_mem_t:
    if name not in MEMORY_TYPES:
        error = nixlInvalidParamError if name is None else UnknownName
        raise error(f'mem_type takes "DRAM", "VRAM" or "FILE", not {name!r}')
    return check_offered(MEMORY_TYPES[name])


def check_offered(kind: nixl_mem_t) -> nixl_mem_t:
    if kind in (OBJ_SEG, BLK_SEG):
        what = "object stores (OBJ)" if kind == OBJ_SEG else "block devices (BLOCK)"
        raise nixlNotSupportedError(f"ferrywire's drop-in does not offer {what}")
    return kind


def make_list(kind: type[List], descs: Any, mem_type: str | None) -> List:
    if isinstance(descs, kind):
        return descs
    if descs is None or isinstance(descs, nixlRegDList | nixlXferDList):
        raise nixlInvalidParamError(f"expected a {kind.__name__}, not a {type(descs).__name__}")
    if hasattr(descs, "data_ptr"):
        descs = [descs]
    if len(descs) and hasattr(descs[0], "data_ptr"):
        if not all(tensor.is_contiguous() and tensor.device == descs[0].device for tensor in descs):
            raise nixlInvalidParamError("the tensors must be contiguous and on one device")
        device = descs[0].get_device()
        rows = [(tensor.data_ptr(), tensor.nbytes, max(device, 0)) for tensor in descs]
        made = kind(DRAM_SEG if device < 0 else VRAM_SEG, rows)
        if isinstance(made, nixlRegDList):
            made._tensors = {row[:2]: tensor for row, tensor in zip(rows, descs, strict=True)}
        return made
    if hasattr(descs, "ndim") and descs.shape[1:] != (3,):
        raise nixlInvalidParamError(f"a descriptor array is N x 3, not {descs.shape}")
    return kind(memory_type(mem_type), descs)
