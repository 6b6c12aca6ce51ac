"""vLLM servers as child processes, and requests to them."""

import collections
import contextlib
import http.client
import itertools
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

MODEL = "distilbert/distilgpt2"
BLOCK_SIZE = 32
# Room for a few long requests, so that pages are reused at once and requests are pre-empted.
BLOCKS = 64
CONNECTOR_TIMEOUT = 20
# A request with no answer for this long is stuck.
PATIENCE = 180
PORTS = itertools.count(8100)


def say(text):
    print(time.strftime("%H:%M:%S"), text, flush=True)


class Server:
    def __init__(self, folder, role, ranks=1, connector="FerrywireConnector"):
        self.name = f"{connector} {role} {ranks}"
        self.port, self.log = next(PORTS), folder / f"{self.name}.log"
        transfer = {
            "kv_connector": connector,
            "kv_role": role,
            "kv_buffer_device": "cpu",
            "kv_connector_extra_config": {"timeout": CONNECTOR_TIMEOUT},
        }
        flags = {
            "host": "127.0.0.1",
            "port": self.port,
            "tensor-parallel-size": ranks,
            "dtype": "float32",
            "max-model-len": 1024,
            "max-num-seqs": 16,
            "block-size": BLOCK_SIZE,
            "num-gpu-blocks-override": BLOCKS,
            "kv-cache-memory-bytes": 256 << 20,
            "kernel-config": json.dumps({"enable_jit_warmup": False}),
            "compilation-config": json.dumps({"custom_ops": ["none"]}),
            "kv-transfer-config": json.dumps(transfer),
        }
        self.command = [Path(sys.executable).with_name("vllm"), "serve", MODEL, "--enforce-eager"]
        self.command += [f"--{flag}={value}" for flag, value in flags.items()]
        self.environment = os.environ | {
            "PYTHONPATH": f"{Path(__file__).parent}:{folder}",
            "FERRYWIRE_TOKEN": "the check's own token",
            "VLLM_HOST_IP": "127.0.0.1",
            "VLLM_NIXL_SIDE_CHANNEL_PORT": str(self.port + 1000),
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            "VLLM_NO_USAGE_STATS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": "1",
            "TORCHDYNAMO_DISABLE": "1",
        }
        self.environment.pop("PYTHONDONTWRITEBYTECODE", None)
        self.start()

    def start(self):
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                self.command, env=self.environment, stdout=log, stderr=log, process_group=0
            )

    def await_start(self):
        while self.process.poll() is None:
            with contextlib.suppress(OSError):
                self.call("GET", "/health")
                return self
            time.sleep(0.5)
        raise AssertionError(f"{self.name} has ended; see {self.log}")

    def signal(self, number):
        os.killpg(self.process.pid, number)

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            self.signal(signal.SIGKILL)
        self.process.wait()

    def call(self, method, path, body=None, timeout=PATIENCE):
        """After a `TimeoutError` the connection is closed, which aborts the request."""
        with contextlib.closing(
            http.client.HTTPConnection("127.0.0.1", self.port, timeout=timeout)
        ) as link:
            link.request(
                method, path, body and json.dumps(body), {"Content-Type": "application/json"}
            )
            reply = link.getresponse()
            text = reply.read().decode()
        assert reply.status == 200, f"{self.name} answered {reply.status}: {text[:300]}"
        return text

    def complete(self, request, timeout=PATIENCE, **more):
        plain = {"model": MODEL, "temperature": 0, "ignore_eos": True, "max_tokens": 8}
        body = plain | {"logprobs": 0, "return_token_ids": True} | request | more
        return json.loads(self.call("POST", "/v1/completions", body, timeout))

    def prefill(self, request):
        """Give the request as a router passes it on to a decode server."""
        params = {"do_remote_decode": True, "do_remote_prefill": False}
        reply = self.complete(request, max_tokens=1, kv_transfer_params=params)
        return request | {"kv_transfer_params": reply["kv_transfer_params"]}

    def metrics(self):
        """Summed by name, and by the label `source` where there is one."""
        # A server reports only as it takes steps.
        self.complete({"prompt": [1], "max_tokens": 2})
        totals = collections.Counter()
        for family in text_string_to_metric_families(self.call("GET", "/metrics")):
            for sample in family.samples:
                totals[sample.labels.get("source", sample.name.removeprefix("vllm:"))] += (
                    sample.value
                )
        return totals
