"""Each rank of a 2 x 2 mesh in turn, on PyTorch's process group that needs no other rank."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard
from torch.testing._internal.distributed.fake_pg import FakeStore

import ferrywire

CASES = {
    "uneven": ((5, 7), [Shard(0), Shard(1)]),
    "twice": ((7, 2), [Shard(0), Shard(0)]),
    "replicated": ((3, 5), [Replicate(), Shard(-1)]),
    "empty on some": ((1, 3), [Shard(0), Replicate()]),
    "fsdp over tensor parallel": ((8, 3), [_StridedShard(0, split_factor=2), Shard(0)]),
    "scalar": ((), [Replicate(), Replicate()]),
}

with ferrywire.Engine() as engine:
    wholes = {name: torch.randn(shape) for name, (shape, _) in CASES.items()}
    gathered = {name: torch.zeros_like(whole) for name, whole in wholes.items()}
    engine.register_tensors(gathered, name="gathered")
    peer = engine.connect(engine.address)
    for rank in range(4):
        dist.init_process_group("fake", rank=rank, world_size=4, store=FakeStore())
        mesh = init_device_mesh("cpu", (2, 2))
        sharded = {
            name: distribute_tensor(wholes[name], mesh, placements, src_data_rank=None)
            for name, (_, placements) in CASES.items()
        }
        with engine.register_tensors(sharded, shared=False) as local:
            peer.write_tensors(local, peer.tensors("gathered")).wait()
        for placement, message in (
            (Partial(), "partial"),
            (_StridedShard(0, split_factor=2), "separate stretches"),
        ):
            odd = DTensor.from_local(torch.ones(4), mesh, [placement, Replicate()])
            with pytest.raises(ValueError, match=f'"odd".*{message}'):
                engine.register_tensors({"odd": odd})
        dist.destroy_process_group()
    assert all(torch.equal(gathered[name], wholes[name]) for name in CASES)
