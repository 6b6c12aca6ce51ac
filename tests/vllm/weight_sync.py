"""The check `weights`: this process changes the model, and servers must answer as it does."""

import json
import os
import socket
import time
import types
import unittest

from servers import MODEL, Server, say

PROMPT = [464, 25585, 1364, 262, 35994]
TOKENS = 8
raises = unittest.TestCase().assertRaisesRegex


class WeightServer(Server):
    def __init__(self, folder, ranks):
        super().__init__(folder, "weights", ranks, connector="ferrywire")

    def start(self):
        self.command = [it for it in self.command if not str(it).startswith("--kv-transfer")]
        self.command += ['--weight-transfer-config={"backend": "ferrywire"}']
        self.environment["VLLM_SERVER_DEV_MODE"] = "1"
        super().start()

    def assert_answers_as(self, model):
        import torch

        answer = self.complete({"prompt": PROMPT}, max_tokens=TOKENS)["choices"][0]
        with torch.no_grad():
            logits = model(torch.tensor([PROMPT + answer["token_ids"]])).logits[0]
        chances, tokens = logits[len(PROMPT) - 1 : -1].log_softmax(-1).max(-1)
        assert answer["token_ids"] == tokens.tolist(), f"{self.name} gives other tokens"
        error = (torch.tensor(answer["logprobs"]["token_logprobs"]) - chances).abs().max()
        assert error < 2e-3, f"{self.name} gives other logits"
        return error.item()


def weights(lab):
    servers = [WeightServer(lab.folder, ranks) for ranks in (1, 2)]
    for server in servers:
        lab.cleanup.callback(server.kill)
    shared = ("FERRYWIRE_TOKEN", "VLLM_HOST_IP", "HF_HUB_OFFLINE", "OMP_NUM_THREADS")
    os.environ.update({name: servers[0].environment[name] for name in shared})

    import torch
    from transformers import AutoModelForCausalLM
    from vllm.distributed import weight_transfer

    from ferrywire.vllm.weights import FerrywireTrainerInitInfo

    assert_a_failed_update_leaves_nothing_behind()
    model = AutoModelForCausalLM.from_pretrained(MODEL).eval()
    torch.manual_seed(1)
    urls = [f"http://127.0.0.1:{server.await_start().port}" for server in servers]
    trainer = weight_transfer.WeightTransferTrainerFactory.trainer_init(
        FerrywireTrainerInitInfo(rank=0, bucket_bytes=100 << 20),
        client=[weight_transfer.HTTPVLLMWeightSyncClient(url) for url in urls],
        source=weight_transfer.ModuleSource(model),
    )
    lab.cleanup.callback(trainer.shutdown)

    def train():
        # Noise, as real steps on one prompt soon make every answer certain, whatever the weights.
        for parameter in model.parameters():
            parameter.data += 0.005 * torch.randn_like(parameter)
        with raises(AssertionError, "gives other"):
            servers[0].assert_answers_as(model)

    for version in ("1", "2", "3"):
        train()
        start = time.perf_counter()
        for server in servers:
            server.call("POST", "/pause")
        trainer.send_weights(version)
        for server in servers:
            server.call("POST", "/resume")
        seconds = time.perf_counter() - start
        error = max(server.assert_answers_as(model) for server in servers)
        say(f"version {version} reached both servers in {seconds:.2f} s; logits within {error:.0e}")
        # The server forgets its trainer, as after a restart.
        servers[int(version) % 2].call("POST", "/shutdown_weight_transfer_engine")

    assert_keeps_its_token(servers[0])
    train()
    servers[1].kill()
    with raises(ExceptionGroup, "1 of 2 servers"):
        trainer.send_weights("4")
    servers[0].assert_answers_as(model)
    say("a server that was killed failed alone")


def assert_a_failed_update_leaves_nothing_behind():
    """The first update ends inside a layer, as between the parts of a fused weight."""
    import torch
    from vllm.model_executor.model_loader import reload

    from ferrywire.vllm.weights import FerrywireWorkerEngine

    worker = object.__new__(FerrywireWorkerEngine)
    worker.model = torch.nn.RNNCell(4, 4, bias=False)
    worker._receiver = types.SimpleNamespace(start=lambda: None)
    reload.record_metadata_for_reloading(worker.model)
    for value, names in ((1.0, ["weight_ih"]), (2.0, ["weight_ih", "weight_hh"])):
        worker.start_weight_update()
        for parameter in [getattr(worker.model, name) for name in names]:
            parameter.weight_loader(parameter, torch.full(parameter.shape, value))
    assert all((it == 2).all() for it in worker.model.parameters()), worker.model.state_dict()


def assert_keeps_its_token(server):
    """It dials no address that is not signed, and shows its token nowhere."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        invitation = json.dumps([f"127.0.0.1:{listener.getsockname()[1]}", "a", "b", 1])
        info = {"invitation": invitation, "signature": "0" * 64}
        with raises(AssertionError, "answered") as refusal:
            server.call("POST", "/init_weight_transfer_engine", {"init_info": info})
        with raises(BlockingIOError, ""):
            listener.accept()
    log = server.log.read_text()
    assert "the init_info was changed" in log
    shown = str(refusal.exception) + server.call("GET", "/server_info") + log
    assert server.environment["FERRYWIRE_TOKEN"] not in shown
