"""The weight backend's two halves on real engines, with the test in vLLM's place."""

import contextlib
import json
import socket

import pytest
from support import PATIENCE

import ferrywire
from ferrywire.vllm._invitation import Invitation

torch = pytest.importorskip("torch")

from ferrywire.vllm._buckets import Manifest, Parameter, pack, unpack  # noqa: E402
from ferrywire.vllm._weight_receiver import WeightReceiver  # noqa: E402
from ferrywire.vllm._weight_sender import WeightSender  # noqa: E402

TOKEN = "open sesame"
CPU = torch.device("cpu")


def model(seed):
    torch.manual_seed(seed)
    return {
        "step": torch.tensor(seed),
        "odd": torch.randn(3).to(torch.float8_e4m3fn),
        "transposed": torch.randn(30, 50, dtype=torch.bfloat16).T,
        "empty": torch.empty(0, 4),
        "one": torch.randn(4, 4)[:1, 1],
        "trained": torch.nn.Parameter(torch.randn(40, 10)),
    }


def manifest_of(weights, bucket_bytes):
    parameters = [Parameter(name, it.dtype, tuple(it.shape)) for name, it in weights.items()]
    return Manifest.of(parameters, bucket_bytes)


def assert_same(got, wanted):
    assert list(got) == list(wanted)
    for name, it in wanted.items():
        assert got[name].dtype == it.dtype and got[name].double().equal(it.double()), name


class Server:
    """A client and one worker. All between the two passes through JSON, as over HTTP."""

    def __init__(self, token=TOKEN):
        self.token, self.receiver, self.seen, self.fault = token, None, [], None
        self.weights, self.version = {}, None

    def init_weight_transfer_engine(self, info):
        self.seen.append(json.dumps(info))
        invitation = Invitation.from_info(*json.loads(self.seen[-1]).values(), self.token)
        if self.receiver is None or not self.receiver.serves(invitation):
            self.stop()
            self.receiver = WeightReceiver(ferrywire.Engine(token=self.token), invitation, CPU)

    def start_weight_update(self):
        self.receiver.start()
        self.weights = {}

    def update_weights(self, info):
        self.seen.append(json.dumps(info))
        self.receiver.receive(self.load_weights)

    def load_weights(self, weights):
        for name, tensor in weights:
            if name == self.fault:
                raise KeyError(name)
            self.weights[name] = tensor

    def finish_weight_update(self, weight_version):
        self.version = weight_version

    def stop(self):
        if self.receiver:
            self.receiver.close()
        self.receiver = None


@contextlib.contextmanager
def trainer(servers):
    engine, manifest = ferrywire.Engine(token=TOKEN), manifest_of(model(0), 1000)
    sender = WeightSender(engine, TOKEN, servers, manifest, device=CPU, timeout=PATIENCE)
    try:
        yield sender
    finally:
        for server in servers:
            server.stop()
        sender.close()


@pytest.mark.parametrize("bucket_bytes", [1, 7, 1000, 4614, 4615, 1 << 30])
def test_buckets_of_any_size_give_the_parameters_back(bucket_bytes):
    weights = model(1)
    manifest = Manifest.decode(manifest_of(weights, bucket_bytes).encode())
    assert manifest.bucket_bytes <= bucket_bytes
    assert 0 <= manifest.buckets * manifest.bucket_bytes - 4615 < manifest.buckets
    bucket = torch.empty(manifest.bucket_bytes, dtype=torch.uint8)
    assert len(list(pack(manifest, weights.items(), bucket))) == manifest.buckets
    assert_same(dict(unpack(manifest, pack(manifest, weights.items(), bucket), bucket)), weights)


def test_a_server_that_fails_or_restarts_holds_no_other_up_and_gets_the_next_version():
    servers = [Server() for _ in range(3)]
    with trainer(servers) as sender:
        sender.invite()
        servers[0].fault = "transposed"
        with pytest.raises(ExceptionGroup, match="1 of 3 servers") as raised:
            sender.send(model(1).items(), "v1")
        assert raised.value.exceptions[0].__notes__ == ["at the server of client 0"]
        assert [server.version for server in servers] == [None, "v1", "v1"]
        assert_same(servers[2].weights, model(1))
        servers[0].fault = None
        servers[1].stop()
        sender.send(model(2).items(), "v2")
        for server in servers:
            assert_same(server.weights, model(2))
            assert server.version == "v2" and TOKEN not in "".join(server.seen)


@pytest.mark.parametrize(
    "change, words",
    [
        (lambda it: it[:-1], "ended before 'trained'"),
        (lambda it: [*it, ("extra", torch.ones(1))], "gave Parameter.name='extra'"),
        (lambda it: [*it[:-1], ("trained", torch.ones(10, 40))], r"shape=\(10, 40\)"),
    ],
)
def test_a_source_that_breaks_its_metadata_finishes_no_server(change, words):
    server = Server()
    with trainer([server]) as sender:
        with pytest.raises(ValueError, match=words):
            sender.send(change(list(model(1).items())), "v1")
        assert server.version is None
        sender.send(model(2).items(), "v2")
        assert_same(server.weights, model(2))


def test_a_worker_dials_only_an_address_that_a_holder_of_its_token_has_signed():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        invitation = Invitation(f"127.0.0.1:{listener.getsockname()[1]}", "bucket", "manifest", 1)
        genuine = invitation._replace(address="127.0.0.1:1").to_info(TOKEN)
        for info in (
            invitation.to_info(""),
            invitation.to_info("a guess"),
            genuine | {"invitation": json.dumps(invitation)},
            genuine | {"signature": "é"},
            genuine | {"signature": None},
        ):
            with pytest.raises((TypeError, ValueError), match="init_info") as raised:
                Server().init_weight_transfer_engine(info)
            assert TOKEN not in str(raised.value)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_with_no_token_only_loopback_is_taken():
    def read(address):
        return Invitation.from_info(*Invitation(address, "", "", 1).to_info("").values(), "")

    assert read("[::1]:9").address == "[::1]:9"
    for address in ("192.0.2.1:9", "trainer.invalid:9", ""):
        with pytest.raises(ValueError, match="not on loopback"):
            read(address)
