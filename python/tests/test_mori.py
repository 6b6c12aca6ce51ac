"""The MORI-IO drop-in. The original needs ROCm, so the expected values come from its source."""

import types

import numpy as np
import pytest
from support import eventually, listeners, pattern

import ferrywire
from ferrywire.compat import mori
from ferrywire.compat.mori import BackendType, StatusCode

TARGET = """
    import ctypes
    from ferrywire.compat import mori
    engine, pool = mori.IOEngine("far", mori.IOEngineConfig("127.0.0.1")), (ctypes.c_char * 64)()
    engine.create_backend(mori.BackendType.RDMA)
    memory = engine.register_memory(ctypes.addressof(pool), 64, -1, mori.MemoryLocationType.CPU)
    print(engine.get_engine_desc().pack().hex(), memory.pack().hex())
    sys.stdin.read()
"""


def side(key, array, notification=True, host="127.0.0.1"):
    engine = mori.IOEngine(key, mori.IOEngineConfig(host=host, port=0))
    config = mori.RdmaBackendConfig(2, -1, 1, mori.PollCqMode.POLLING, notification)
    engine.create_backend(BackendType.RDMA, config)
    own = engine.register_memory(array.ctypes.data, array.nbytes, -1, mori.MemoryLocationType.CPU)
    memory = mori.MemoryDesc.unpack(own.pack())
    assert memory == own and (memory.engine_key, memory.size) == (key, array.nbytes)
    return types.SimpleNamespace(engine=engine, array=array, memory=memory)


def linked(near_notifies=True, far_notifies=True):
    near = side("near", pattern(4096), near_notifies)
    far = side("far", np.zeros(4096, np.uint8), far_notifies)
    near.engine.register_remote_engine(mori.EngineDesc.unpack(far.engine.get_engine_desc().pack()))
    return near, far


def test_single_and_batch_transfers_take_the_local_side_first():
    near, far = linked()
    engine, original = near.engine, near.array.copy()
    status = engine.write(near.memory, 10, far.memory, 100, 50, engine.allocate_transfer_uid())
    status.Wait()
    assert (status.Code(), status.Succeeded(), status.Failed()) == (StatusCode.SUCCESS, True, False)
    assert engine.read(near.memory, 0, far.memory, 100, 5, 2).WaitFor() == StatusCode.SUCCESS
    assert np.array_equal(near.array[:5], original[10:15])

    near_pair, far_pair = [near.memory] * 2, [far.memory] * 2
    statuses = engine.batch_write(
        near_pair, [[200, 300], [400]], far_pair, [[0, 8], [16]], [[8, 8], [8]], [3, 4]
    )
    assert len(statuses) == 2 and engine.wait_all(statuses) == StatusCode.SUCCESS
    statuses = engine.batch_read([near.memory], [[1000]], [far.memory], [[0]], [[24]], [5])
    assert engine.wait_all(statuses, timeout_ms=60_000) == StatusCode.SUCCESS
    assert np.array_equal(near.array[1000:1024], original[np.r_[200:208, 300:308, 400:408]])


def test_a_session_gives_one_status_for_a_batch():
    near, far = linked()
    session = near.engine.create_session(near.memory, far.memory)
    uids = [session.allocate_transfer_uid(), near.engine.allocate_transfer_uid()]
    assert uids[0] != uids[1] and session.alive()
    status = session.batch_write([0, 2048], [2048, 0], [2048, 2048], uids[0])
    eventually(lambda: not status.InProgress())
    assert status.Succeeded() and np.array_equal(far.array, np.roll(near.array, 2048))
    assert session.read(0, 0, 2048, uids[1]).WaitFor() == StatusCode.SUCCESS
    assert np.array_equal(near.array[:2048], near.array[2048:])
    far.engine.deregister_memory(far.memory)
    assert session.write(0, 0, 8, 9).WaitFor() == StatusCode.ERR_NOT_FOUND
    eventually(lambda: not session.alive())
    near.engine.deregister_memory(near.memory)
    assert near.engine.create_session(near.memory, far.memory) is None


def test_an_inbound_status_follows_the_data_and_stays():
    near, far = linked()
    assert far.engine.pop_inbound_transfer_status("near", 7) is None
    near.engine.write(near.memory, 0, far.memory, 0, 4096, 7)
    assert eventually(lambda: far.engine.pop_inbound_transfer_status("near", 7)).Succeeded()
    assert np.array_equal(far.array, near.array)
    assert far.engine.pop_inbound_transfer_status("near", 7).Succeeded()
    assert far.engine.pop_inbound_transfer_status("other", 7) is None


@pytest.mark.parametrize("flags", [(False, False), (False, True), (True, False), "variable"])
def test_without_notification_data_moves_and_no_status_arrives(monkeypatch, flags):
    if flags == "variable":
        monkeypatch.setenv("MORI_IO_ENABLE_NOTIFICATION", "0")
        flags = True, True
    near, far = linked(*flags)
    assert near.engine.write(near.memory, 0, far.memory, 0, 4096, 7).WaitFor() == StatusCode.SUCCESS
    assert np.array_equal(far.array, near.array)
    assert far.engine.pop_inbound_transfer_status("near", 7) is None


def test_failures_arrive_as_statuses():
    near, far = linked()
    engine = near.engine
    outside = engine.write(near.memory, 0, far.memory, 4090, 8, 1)
    (uneven,) = engine.batch_write([near.memory], [[0, 8]], [far.memory], [[0]], [[8]], [2])
    (ragged,) = engine.batch_write([near.memory], [], [far.memory], [[0]], [[8]], [3])
    assert {status.Code() for status in (outside, uneven, ragged)} == {StatusCode.ERR_INVALID_ARGS}
    outside.Update(StatusCode.SUCCESS, "")
    assert outside.Failed() and outside.Message()
    engine.deregister_remote_engine(far.engine.get_engine_desc())
    assert engine.write(near.memory, 0, far.memory, 0, 8, 4).Code() == StatusCode.ERR_NOT_FOUND
    engine.remove_backend(BackendType.RDMA)
    assert engine.write(near.memory, 0, far.memory, 0, 8, 5).Code() == StatusCode.ERR_BAD_STATE
    assert not far.array.any() and mori.TransferStatus().Init()
    with pytest.raises(ValueError, match="both ends"):
        mori.EngineDesc.unpack(b"\x96\xa3far")


def test_waits_time_out_and_report_a_lost_engine(start):
    near, target = side("near", pattern(64)), start(TARGET)
    desc, memory = map(bytes.fromhex, target.line().split())
    near.engine.register_remote_engine(mori.EngineDesc.unpack(desc))
    session = near.engine.create_session(near.memory, mori.MemoryDesc.unpack(memory))
    target.freeze()
    status, wrong = session.write(0, 0, 64, 1), session.write(0, 0, 65, 2)
    waits = status.WaitFor(1), near.engine.wait_all([status], 0), near.engine.wait_all([status], 60)
    assert set(waits) == {StatusCode.IN_PROGRESS}
    assert near.engine.wait_all([status, wrong]) == StatusCode.ERR_INVALID_ARGS
    target.kill()
    assert near.engine.wait_all([status]) == StatusCode.ERR_RDMA_OP
    assert "127.0.0.1" in status.Message()


def test_a_tensor_is_registered_in_place():
    torch = pytest.importorskip("torch")
    (near, far), tensor = linked(), torch.zeros(32, 64, dtype=torch.bfloat16)
    memory = far.engine.register_torch_tensor(tensor)
    assert (memory.device_id, memory.loc, memory.size) == (-1, mori.MemoryLocationType.CPU, 4096)
    near.engine.write(near.memory, 0, memory, 0, 4096, 1).Wait()
    assert np.array_equal(tensor.view(torch.uint8).ravel(), near.array)
    with pytest.raises(RuntimeError, match="contiguous"):
        far.engine.register_torch_tensor(tensor.T)


def test_it_binds_only_its_address_and_refuses_strangers(engine):
    before = listeners()
    guarded = side("guarded", pattern(8), host="127.0.0.3")
    desc = guarded.engine.get_engine_desc()
    assert listeners() - before == {f"127.0.0.3:{desc.port}"} and desc._token not in repr(desc)
    with pytest.raises(ferrywire.AccessDenied):
        engine.connect(f"{desc.host}:{desc.port}")


def test_what_is_not_offered_names_itself(monkeypatch):
    engine = mori.IOEngine("engine", mori.IOEngineConfig())
    with pytest.raises(ferrywire.Unsupported, match="FABRIC"):
        engine.create_backend(BackendType.FABRIC)
    monkeypatch.setenv("MORI_RDMA_DEVICES", "absent_0")
    with pytest.raises(ValueError, match="MORI_RDMA_DEVICES.*absent_0"):
        engine.create_backend(BackendType.XGMI, mori.XgmiBackendConfig())
