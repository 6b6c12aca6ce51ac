"""vLLM's KV tensors as a paged cache."""

import hashlib
from typing import Any

from ._heads import heads_of
from ._worker import Cache


def as_cache(
    tensors: dict[str, Any], pages: int, heads: int, rank: tuple[int, int]
) -> tuple[Cache, dict[str, str]]:
    """Each tensor is `[blocks, heads, tokens, content]`, in any order in memory.

    Also give what a peer's cache must agree on.
    """
    # Layers that share their KV name one tensor.
    by_address = {tensor.data_ptr(): tensor for _, tensor in sorted(tensors.items())}
    first = next(iter(by_address.values()))
    are_heads_first = first.stride(1) > first.stride(2)
    layers = []
    for tensor in by_address.values():
        layer = tensor if are_heads_first else tensor.transpose(1, 2)
        if not layer.is_contiguous() or layer.shape[0] % pages:
            raise ValueError(
                f"FerrywireConnector needs each layer's pages side by side, not with strides "
                f"{tensor.stride()}; set VLLM_KV_CACHE_LAYOUT=LBHNC"
            )
        # A kernel's blocks may be smaller than the scheduler's.
        layers.append(layer.detach().unflatten(0, (pages, -1)))

    own_heads = len(heads_of(*rank, heads))
    is_by_head = all(tensor.shape[1] == own_heads for tensor in by_address.values())
    names = hashlib.sha256(" ".join(sorted(tensors)).encode()).hexdigest()[:8]
    order = "heads, then tokens" if are_heads_first else "tokens, then heads"
    facts = {
        "KV dtype": str(first.dtype),
        "layout": f"{order}; {first.shape[2]} tokens of {first.shape[3]} values",
        "layers": f"{len(layers)} ({names})",
        "split": "by head" if is_by_head else f"for {rank[1]} tensor-parallel ranks",
    }
    if is_by_head:
        return Cache(layers, heads, 2 if are_heads_first else 3), facts
    return Cache(layers, rank[1], None), facts
