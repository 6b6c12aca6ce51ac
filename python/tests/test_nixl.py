"""Where the NIXL drop-in promises more than the original does."""

import json
import os
import pickle
import sys

import numpy as np
import pytest
from support import eventually, isolated, pattern, program, run

import ferrywire
from ferrywire.compat import nixl

SIZE = 32 << 20
TARGET = f"""
    import ctypes
    from ferrywire.compat import nixl
    agent, pool = nixl.nixl_agent("far"), (ctypes.c_char * {SIZE})()
    ctypes.memset(pool, 7, {SIZE})
    agent.register_memory([(ctypes.addressof(pool), {SIZE}, 0, "")], "DRAM")
    print(ctypes.addressof(pool), agent.get_agent_metadata().hex())
    sys.stdin.read()
"""


def agent_with(name, array):
    agent = nixl.nixl_agent(name)
    agent.array = array
    agent.descs = agent.register_memory([(array.ctypes.data, array.nbytes, 0, "")], "DRAM")
    return agent


def finish(agent, handle):
    agent.transfer(handle)
    eventually(lambda: agent.check_xfer_state(handle) == "DONE")


def pull_from(near, target, size=SIZE):
    base, metadata = target.line().split()
    name = near.add_remote_agent(bytes.fromhex(metadata))
    here, there = (
        near.get_xfer_descs([(at, size, 0)], "DRAM") for at in (near.array.ctypes.data, int(base))
    )
    return near.initialize_xfer("READ", here, there, name)


def test_releasing_a_handle_ends_its_transfer_or_raises(start):
    target, near = start(TARGET), agent_with("near", np.zeros(SIZE, np.uint8))
    handle = pull_from(near, target)
    finish(near, handle)
    target.freeze()
    assert near.transfer(handle) == "PROC"
    for call in (near.transfer, near.release_xfer_handle):
        with pytest.raises(nixl.nixlRepostActiveError):
            call(handle)
    target.thaw()
    eventually(handle._transfer.done)
    near.release_xfer_handle(handle)
    with pytest.raises(nixl.nixlInvalidParamError, match="released"):
        near.transfer(handle)


def test_a_lost_agent_raises_and_can_be_added_again(start):
    near = agent_with("near", np.zeros(8, np.uint8))
    for _ in range(2):
        target = start(TARGET)
        handle = pull_from(near, target, 8)
        near.array[:] = 0
        finish(near, handle)
        assert near.array.all()
        target.freeze()
        near.transfer(handle)
        target.kill()
        with pytest.raises(nixl.nixlRemoteDisconnectError, match="far"):
            eventually(lambda handle=handle: near.check_xfer_state(handle) == "DONE")
        assert not near.check_remote_metadata("far")
        with pytest.raises(nixl.nixlRemoteDisconnectError):
            near.send_notif("far", b"anyone?")


def test_old_metadata_does_not_reach_a_new_registration():
    near, far = agent_with("near", pattern(64)), agent_with("far", np.zeros(64, np.uint8))
    near.add_remote_agent(far.get_agent_metadata())
    handle = near.initialize_xfer("WRITE", near.descs.trim(), far.descs.trim(), "far")
    far.deregister_memory(far.descs)
    far.register_memory(far.descs)
    with pytest.raises(nixl.nixlNotFoundError):
        finish(near, handle)
    assert not far.array.any()
    near.add_remote_agent(far.get_agent_metadata())
    finish(near, near.initialize_xfer("WRITE", near.descs.trim(), far.descs.trim(), "far"))
    assert np.array_equal(far.array, near.array)


@pytest.mark.parametrize("seed", range(5))
def test_strided_blocks_are_numbered_run_after_run(seed):
    rng = np.random.default_rng(seed)
    agent = agent_with("alone", np.concatenate([pattern(4096), np.zeros(4096, np.uint8)]))
    base = agent.array.ctypes.data
    runs = [(rng.integers(1000), rng.integers(8, 40), rng.integers(1, 9)) for _ in range(6)]
    starts = [start + stride * n for start, stride, count in runs for n in range(count)]
    rows = np.array([(base + start, 8, 0, stride, count) for start, stride, count in runs], "u8")
    here = agent.prep_xfer_dlist("", rows, "DRAM")
    there = agent.prep_xfer_dlist("alone", np.array([[base + 4096, 8, 0, 8, 50]], "u8"), "DRAM")
    chosen = rng.integers(len(starts), size=50)
    finish(agent, agent.make_prepped_xfer("WRITE", here, chosen, there, np.arange(50)))
    expected = [agent.array[starts[index] :][:8] for index in chosen]
    assert np.array_equal(agent.array[4096:][:400], np.ravel(expected))


def test_tensors_describe_themselves():
    torch = pytest.importorskip("torch")
    source, target = torch.randn(3, 8).bfloat16(), torch.zeros(3, 8, dtype=torch.bfloat16)
    near, far = nixl.nixl_agent("near"), nixl.nixl_agent("far")
    near.register_memory(source)
    far.register_memory(list(target))
    name = near.add_remote_agent(far.get_agent_metadata())
    sides = near.get_xfer_descs(list(source)), near.get_xfer_descs(list(target))
    near.transfer(near.initialize_xfer("WRITE", *sides, name, "uuid-1"))
    eventually(lambda: far.check_remote_xfer_done("near", b"uuid"))
    assert torch.equal(source, target)


def test_only_holders_of_the_metadata_or_the_variable_get_in(engine, monkeypatch):
    agent = nixl.nixl_agent("guarded")
    with pytest.raises(ferrywire.AccessDenied):
        engine.connect(json.loads(agent.get_agent_metadata())["address"])
    monkeypatch.setenv("FERRYWIRE_TOKEN", "shared secret")
    near, far = nixl.nixl_agent("near"), nixl.nixl_agent("far")
    assert b"shared secret" not in far.get_agent_metadata()
    assert near.add_remote_agent(far.get_agent_metadata()) == b"far"


def test_it_binds_one_address_which_its_variables_choose():
    code = program("""
        import subprocess
        from ferrywire.compat import nixl
        del os.environ["FERRYWIRE_LISTEN"]
        for name, value in [
            ("VLLM_HOST_IP", "0.0.0.0"),
            ("VLLM_HOST_IP", "198.51.100.1"),
            ("VLLM_NIXL_SIDE_CHANNEL_HOST", "localhost"),
            ("FERRYWIRE_LISTEN", "127.0.0.9:0"),
        ]:
            os.environ[name] = value
            agent = nixl.nixl_agent("agent")
            (line,) = subprocess.check_output(["ss", "-Hltn"], text=True).splitlines()
            print(line.split()[3].split(":")[0])
            del agent
    """)
    setup = """ip link add eth0 up type veth peer name eth1 && ip link set eth1 up &&
        ip address add 192.0.2.1/24 dev eth0 && ip address add 198.51.100.1/24 dev eth0"""
    output = run(*isolated(sys.executable, "-c", code, setup=setup)).stdout
    assert output.split() == ["192.0.2.1", "198.51.100.1", "127.0.0.1", "127.0.0.9"]


@pytest.mark.parametrize(
    ("tls", "transport"), [("tcp,self,cuda_copy", "tcp"), ("rc,tcp", "shm"), ('"sm, tcp"', "shm")]
)
def test_ucx_tls_narrows_the_transports(monkeypatch, tls, transport):
    monkeypatch.setenv("UCX_TLS", tls)
    agent = nixl.nixl_agent("alone")
    assert eventually(lambda: agent.agent._remotes.get("alone").link.transport) == transport


def test_what_is_not_offered_names_itself(monkeypatch):
    agent = nixl.nixl_agent("agent")
    with pytest.raises(ferrywire.Unsupported, match="nixl_agent.prep_mem_view"):
        agent.prep_mem_view(None)
    with pytest.raises(ferrywire.Unsupported, match="etcd"):
        agent.fetch_remote_metadata("other")
    with pytest.raises(ferrywire.Unsupported, match="object stores"):
        agent.register_memory([(0, 8, 3, "key")], "OBJ")
    with pytest.raises(ferrywire.Unsupported, match="object stores"):
        agent.register_memory(nixl.nixlRegDList(nixl.nixlBind.OBJ_SEG, [(0, 8, 3, "key")]))
    with pytest.raises(nixl.nixlNotFoundError, match="object stores"):
        agent.create_backend("OBJ")
    monkeypatch.setenv("UCX_NET_DEVICES", "absent_0:1")
    with pytest.raises(nixl.nixlInvalidParamError, match="UCX_NET_DEVICES.*absent_0"):
        nixl.nixl_agent("agent")


@pytest.mark.parametrize("seed", range(5))
def test_serialised_lists_come_back_equal_and_damaged_ones_are_refused(seed):
    rng, agent = np.random.default_rng(seed), nixl.nixl_agent("agent")
    rows = rng.integers(2**64, size=(seed * 3, 3), dtype=np.uint64)
    noted = [(*row, rng.bytes(rng.integers(9))) for row in rows.tolist()]
    for descs in (agent.get_xfer_descs(rows, "VRAM"), agent.get_reg_descs(noted, "FILE")):
        data = agent.get_serialized_descs(descs)
        assert agent.deserialize_descs(data) == descs
        huge = data[:10] + b"\xff" * 8 + data[18:]
        for damaged in [*(data[:end] for end in range(len(data))), data + b"\0", huge]:
            with pytest.raises(nixl.nixlMismatchError):
                agent.deserialize_descs(damaged)


def test_a_pickle_is_never_loaded(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (tmp_path / "made",)

    with pytest.raises(nixl.nixlMismatchError, match="unpickles nothing"):
        nixl.nixl_agent("agent").deserialize_descs(pickle.dumps(MakesAFolder()))
    assert not list(tmp_path.iterdir())


def test_callers_may_pickle_lists_themselves_under_the_first_releases_names():
    descs = nixl.nixlXferDList(nixl.nixlBind.DRAM_SEG, [(8, 8, 0)])
    data = pickle.dumps(descs)
    assert pickle.loads(data) == descs and b"_bindings" in data and b"_lists" not in data


def test_what_describes_no_memory_is_logged_or_raised_as_in_nixl(caplog):
    agent = agent_with("agent", pattern(8))
    assert agent.get_xfer_descs([(1, 2, 3)]) is None and "mem_type" in caplog.text
    assert agent.get_xfer_descs(agent.descs) is None
    with pytest.raises(KeyError, match="^mem_type.*V-RAM"):
        agent.get_xfer_descs([(1, 2, 3)], "V-RAM")
    with pytest.raises(KeyError, match="RD"):
        agent.initialize_xfer("RD", agent.descs.trim(), agent.descs.trim(), "agent")
    for call in (agent.register_memory, agent.deregister_memory, agent.get_serialized_descs):
        with pytest.raises(nixl.nixlInvalidParamError, match="NoneType"):
            call(None)
    with pytest.raises(nixl.nixlInvalidParamError, match="NoneType"):
        agent.initialize_xfer("READ", None, agent.descs.trim(), "agent")


def test_the_lower_agent_may_be_replaced_and_used_alone(monkeypatch):
    bindings, config = nixl.nixlBind, nixl.nixl_agent_config(False, False, 9, backends=[])
    assert (config.enable_pthread, config.enable_listen, config.port) == (False, False, 9)
    near, far = nixl.nixl_agent("replaced", config), agent_with("far", np.zeros(8, np.uint8))
    lower = near.agent = bindings.nixlAgent("near", bindings.nixlAgentConfig())
    assert "POSIX" in lower.getAvailPlugins() and "FILE_SEG" in near.get_plugin_mem_types("POSIX")
    near.create_backend("LIBFABRIC", {"num_threads": "2"})
    assert near.get_backend_params("LIBFABRIC") == {"num_threads": "2"}
    source = pattern(8)
    near.register_memory([(source.ctypes.data, 8, 0, "")], "DRAM")
    sides = [bindings.nixlXferDList(bindings.DRAM_SEG) for _ in range(2)]
    for side, array in zip(sides, (source, far.array), strict=True):
        for offset in (0, 4):
            side.addDesc((array.ctypes.data + offset, 4, 0))
    name = lower.loadRemoteMD(far.get_agent_metadata())
    handle = lower.createXferReq(bindings.NIXL_WRITE, *sides, name, "note")
    lower.postXferReq(handle)
    eventually(lambda: lower.getXferStatus(handle) == bindings.NIXL_SUCCESS)
    assert eventually(far.get_new_notifs) == {"near": [b"note"]}
    assert np.array_equal(far.array, source) and near.query_xfer_backend(handle) == "LIBFABRIC"
    assert near.get_xfer_telemetry(handle).descCount == 2
    monkeypatch.setenv("NIXL_TELEMETRY_ENABLE", ' "No" ')
    with pytest.raises(nixl.nixlNoTelemetryError):
        nixl.nixl_agent("quiet").get_xfer_telemetry(handle)
