"""PyTorch's state dicts, as they are."""

import sys
import types
from pathlib import Path

import pytest
from support import run

torch = pytest.importorskip("torch")


def make_model(seed):
    torch.manual_seed(seed)
    model = torch.nn.Module()
    model.embedding, model.head = torch.nn.Embedding(11, 6), torch.nn.Linear(6, 11, bias=False)
    model.head.weight = model.embedding.weight
    model.half_precision = torch.nn.Linear(6, 5, dtype=torch.bfloat16)
    matrix = torch.randn(4, 7)
    buffers = {
        "transposed": matrix.T if seed % 2 else matrix.T.contiguous(),
        "fp8": torch.randn(3, 5).to(torch.float8_e4m3fn).T,
        "scale": torch.randn(()).to(torch.float8_e5m2),
        "empty": torch.zeros(0, 3),
        "steps": torch.tensor(seed),
        "mask": torch.randn(5) > 0,
        "expanded": torch.randn(1, 4).expand(3, 4),
    }
    for name, buffer in buffers.items():
        model.register_buffer(name, buffer)
    return model


def assert_equal(ours, theirs):
    assert ours.keys() == theirs.keys()
    assert all(ours[name].tolist() == theirs[name].tolist() for name in ours)


@pytest.mark.parametrize("call", ["read_tensors", "write_tensors"])
def test_a_state_dict_moves_as_it_is(pair, call):
    here, there = make_model(1).state_dict(), make_model(2).state_dict()
    pair.far.register_tensors(there, name="weights")
    local = pair.near.register_tensors(here, shared=False)
    getattr(pair.peer, call)(local, pair.peer.tensors("weights")).wait()
    assert_equal(here, there)
    assert_equal(here, make_model(2 if call == "read_tensors" else 1).state_dict())


def test_a_tied_destination_takes_its_last_name_as_load_state_dict_does(pair):
    untied = {name: torch.randn(11, 6) for name in ("embedding.weight", "head.weight")}
    model, reference = make_model(1), make_model(1)
    reference.load_state_dict(untied, strict=False)
    pair.far.register_tensors(model.state_dict(), name="weights")
    local, remote = pair.near.register_tensors(untied, shared=False), pair.peer.tensors("weights")
    pair.peer.write_tensors(local, remote).wait()
    assert_equal(model.state_dict(), reference.state_dict())
    assert pair.peer.stats()["bytes_written"] == 11 * 6 * 4


MOVES = {
    "to": lambda model, tensors: model.to(torch.float64),
    "data": lambda model, tensors: setattr(model.weight, "data", model.weight.data.clone()),
    "assign": lambda model, tensors: model.load_state_dict(
        torch.nn.Linear(2, 2).state_dict(), assign=True
    ),
    "entry": lambda model, tensors: tensors.update(weight=torch.zeros(2, 2)),
}


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("method", ["state_dict", "named_parameters"])
def test_a_tensor_whose_storage_has_moved_is_noticed(engine, method, move):
    model = torch.nn.Linear(2, 2)
    tensors = dict(getattr(model, method)())
    local = engine.register_tensors(tensors, name="weights")
    with local.update(version=1), torch.no_grad():
        model.weight.add_(1)
    with pytest.raises(ValueError, match='"weight" has moved'), local.update(version=2):
        MOVES[move](model, tensors)
    assert local.version is None
    with pytest.raises(ValueError, match='"weight" has moved'), local.update(version=3):
        pytest.fail("the update began")
    peer = engine.connect(engine.address)
    with pytest.raises(ValueError, match='"weight" has moved'):
        peer.read_tensors(local, peer.tensors("weights"))


def test_a_state_dict_may_outlive_its_model(engine):
    model = torch.nn.Linear(2, 2)
    local = engine.register_tensors(model.state_dict(), name="weights")
    del model
    with local.update():
        pass
    assert local.version == 1


def test_a_view_from_the_middle_of_a_weight_notices_its_move(engine):
    fused = torch.nn.Linear(2, 6)
    local = engine.register_tensors({"key": fused.weight.detach()[2:4]}, name="weights")
    fused.to(torch.float64)
    with pytest.raises(ValueError, match='"key" has moved'), local.update():
        pytest.fail("the update began")


def test_a_replaced_layer_is_noticed_unless_the_new_one_takes_its_weight(engine):
    model = torch.nn.Sequential(torch.nn.Sequential(torch.nn.Linear(2, 2, bias=False)))
    local = engine.register_tensors(model.state_dict(), name="weights")
    weight, model[0] = model[0][0].weight, torch.nn.Linear(2, 2, bias=False)
    with pytest.raises(ValueError, match='"0.0.weight" has moved'), local.update():
        pytest.fail("the update began")
    model[0].weight = weight
    with local.update():
        pass
    assert local.version == 1


@pytest.mark.parametrize("is_pinned", [False, True])
def test_an_update_waits_for_a_gpus_copies_into_pinned_tensors(engine, monkeypatch, is_pinned):
    local, waits = engine.register_tensors({"w": torch.zeros(2)}, name="weights"), []

    def stream(name):
        wait = lambda: waits.append((name, local.version))  # noqa: E731
        return types.SimpleNamespace(__cuda_stream__=(0, 1), synchronize=wait)

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: stream("current"))
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda tensor: is_pinned)
    for given in (None, stream("given"), False):
        with local.update(stream=given):
            pass
    assert waits == ([("current", None), ("given", None)] if is_pinned else [])


def test_dtensors_bring_their_own_shards():
    run(sys.executable, Path(__file__).with_name("scenarios") / "dtensors.py")
