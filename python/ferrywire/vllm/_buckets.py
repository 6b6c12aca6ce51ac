"""A model as one run of bytes, cut into buckets of one size.

A worker needs whole parameters in the checkpoint's format, and has no room for a second model.
"""

import json
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

Weights = Iterable[tuple[str, torch.Tensor]]


class Parameter(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]


class Manifest(NamedTuple):
    parameters: list[Parameter]
    buckets: int
    bucket_bytes: int

    @classmethod
    def of(cls, parameters: list[Parameter], most_bytes: int) -> "Manifest":
        total = sum(math.prod(it.shape) * it.dtype.itemsize for it in parameters)
        if not total:
            raise ValueError("the source has no weights")
        bucket_bytes = -(-total // -(-total // most_bytes))
        return cls(parameters, -(-total // bucket_bytes), bucket_bytes)

    def encode(self) -> bytes:
        listed = [(name, str(dtype), shape) for name, dtype, shape in self.parameters]
        return json.dumps([listed, self.buckets, self.bucket_bytes]).encode()

    @classmethod
    def decode(cls, text: bytes | bytearray) -> "Manifest":
        listed, buckets, bucket_bytes = json.loads(text)
        parameters = [
            Parameter(name, getattr(torch, dtype.removeprefix("torch.")), tuple(shape))
            for name, dtype, shape in listed
        ]
        return cls(parameters, buckets, bucket_bytes)


def pack(manifest: Manifest, weights: Weights, bucket: torch.Tensor) -> Iterator[None]:
    """Fill the bucket at each step. The last comes only once every parameter has proved right."""
    used = 0
    for tensor in _checked(manifest.parameters, weights):
        rest = _bytes_of(tensor.detach().contiguous())
        while len(rest):
            if used == len(bucket):
                yield
                used = 0
            count = min(len(rest), len(bucket) - used)
            bucket[used : used + count] = rest[:count]
            rest, used = rest[count:], used + count
    yield


def unpack(manifest: Manifest, fills: Iterator[None], bucket: torch.Tensor) -> Weights:
    """Each step of `fills` refills the bucket. The tensors are new, as vLLM may keep them."""
    used = len(bucket)
    for name, dtype, shape in manifest.parameters:
        tensor = torch.empty(shape, dtype=dtype, device=bucket.device)
        rest = _bytes_of(tensor)
        while len(rest):
            if used == len(bucket):
                next(fills)
                used = 0
            count = min(len(rest), len(bucket) - used)
            rest[:count] = bucket[used : used + count]
            rest, used = rest[count:], used + count
        yield name, tensor


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    # Even a contiguous tensor may have any stride if it has one element.
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _checked(parameters: list[Parameter], weights: Weights) -> Iterator[torch.Tensor]:
    declared = iter(parameters)
    for name, tensor in weights:
        given, expected = Parameter(name, tensor.dtype, tuple(tensor.shape)), next(declared, None)
        if given != expected:
            raise ValueError(f"the source gave {given} where its metadata has {expected}")
        yield tensor
    if missing := next(declared, None):
        raise ValueError(f"the source ended before {missing.name!r}")
