"""The checks of `tools/vllm-check`. An answer is right if it is what one server alone gives."""

import collections
import contextlib
import http.client
import random
import signal
import statistics
import sys
import tempfile
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from servers import CONNECTOR_TIMEOUT, Server, say
from weight_sync import weights

LENGTHS = [1, 2, 31, 32, 33, 64, 65, 90, 100, 130, 160, 200, 250, 300, 400, 600]
STORM = 500
PAUSE = 15


class Lab:
    def __init__(self, folder, cleanup):
        self.folder, self.cleanup = folder, cleanup
        self.prefill, self.decode = self.serve(("kv_producer",), ("kv_consumer",))
        # Random tokens make every page count for the log-probabilities.
        rng = random.Random(1)
        self.prompts = [rng.choices(range(300, 20000), k=length) for length in LENGTHS]
        self.answers = [self.prefill.complete({"prompt": it}) for it in self.prompts]

    def serve(self, *kinds):
        servers = [Server(self.folder, *kind) for kind in kinds]
        for server in servers:
            self.cleanup.callback(server.kill)
        return [server.await_start() for server in servers]

    def request(self, number, is_new=True):
        """A salt keeps it out of the prefix caches."""
        return {"prompt": self.prompts[number], "cache_salt": uuid.uuid4().hex if is_new else "old"}

    def assert_right(self, number, reply, answer=None):
        got, wanted = (it["choices"][0] for it in (reply, answer or self.answers[number]))
        assert got["token_ids"] == wanted["token_ids"], f"prompt {number} got wrong tokens"
        chances = zip(*(it["logprobs"]["token_logprobs"] for it in (got, wanted)), strict=True)
        assert max(abs(a - b) for a, b in chances) < 2e-3, f"prompt {number} got other logits"

    def assert_pair_works(self, prefill, decode):
        def ask(number):
            self.assert_right(number, decode.complete(prefill.prefill(self.request(number))))

        before = [server.metrics() for server in (prefill, decode)]
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(ask, range(len(LENGTHS))))
        assert_drains(prefill)
        sent, got = (it.metrics() - old for it, old in zip((prefill, decode), before, strict=True))
        # A prompt's last token is computed again.
        assert got["external_kv_transfer"] >= sum(LENGTHS) - len(LENGTHS), got
        assert not got["ferrywire_failed_loads_total"]
        count = sent["ferrywire_transfer_seconds_count"]
        say(
            f"{prefill.name} to {decode.name}: {len(LENGTHS)} right answers; {count:.0f} transfers "
            f"of {sent['ferrywire_transfer_bytes_sum'] / 2**20:.0f} MiB in all, "
            f"{1e3 * sent['ferrywire_transfer_seconds_sum'] / count:.1f} ms each"
        )


def assert_drains(server):
    deadline = time.monotonic() + 3 * CONNECTOR_TIMEOUT
    gauges = ["kv_cache_usage_perc", "num_requests_running", "num_requests_waiting"]
    while True:
        metrics = server.metrics()
        assert set(gauges) <= set(metrics)
        left = {name: metrics[name] for name in gauges if metrics[name]}
        if not left:
            return
        assert time.monotonic() < deadline, f"{server.name} keeps {left}"
        time.sleep(1)


def sizes(lab):
    lab.assert_pair_works(lab.prefill, lab.decode)
    prefill, decode = lab.serve(("kv_producer", 2), ("kv_consumer", 2))
    lab.assert_pair_works(prefill, lab.decode)
    lab.assert_pair_works(lab.prefill, decode)
    prefill.kill()
    decode.kill()


def storm(lab):
    outcomes, are_up = collections.Counter(), threading.Event()
    are_up.set()

    def pause(server):
        server.signal(signal.SIGSTOP)
        time.sleep(PAUSE)
        server.signal(signal.SIGCONT)

    def restart(server):
        say(f"{server.name} had {summary(server)}")
        are_up.clear()
        server.kill()
        server.start()
        server.await_start()
        are_up.set()

    faults = [
        (pause, lab.prefill),
        (pause, lab.decode),
        (restart, lab.prefill),
        (restart, lab.decode),
    ]
    faults = {STORM * (at + 1) // 5: fault for at, fault in enumerate(faults)}

    def ask(turn):
        rng = random.Random(turn)
        number, fate = rng.randrange(len(LENGTHS) - 2), rng.random()
        are_up.wait()
        request = lab.prefill.prefill(lab.request(number, is_new=rng.random() < 0.5))
        if turn in faults:
            # Between the two halves of this request, and in the middle of the others.
            fault, server = faults[turn]
            say(f"{fault.__name__}: {server.name}")
            pool.submit(fault, server).add_done_callback(lambda it: it.result())
            time.sleep(0.2)
        elif fate < 0.01:
            return "dropped by the router"
        elif fate < 0.25:
            with contextlib.suppress(TimeoutError):
                lab.assert_right(
                    number, lab.decode.complete(request, 10 ** rng.uniform(-2.5, -0.5))
                )
                return "right"
            return "aborted"
        lab.assert_right(number, lab.decode.complete(request))
        return "right"

    def attempt(turn):
        try:
            return ask(turn)
        except (ConnectionError, http.client.HTTPException):
            assert not are_up.is_set(), "a server that runs has dropped a request"
            return "cut off by a restart"

    with ThreadPoolExecutor(1) as pool, ThreadPoolExecutor(8) as clients:
        outcomes.update(clients.map(attempt, range(STORM)))
    say(f"{STORM} requests: {dict(outcomes)}")
    crowd(lab)
    for server in (lab.prefill, lab.decode):
        assert_drains(server)
        say(f"{server.name} has no page or request left, and had {summary(server)}")
    lab.assert_pair_works(lab.prefill, lab.decode)


def crowd(lab):
    """Answers that outgrow the decode server's cache together, so that it pre-empts some."""
    number, tokens, clients = LENGTHS.index(90), 72, 16
    answer = lab.prefill.complete(lab.request(number), max_tokens=tokens)

    def ask(request):
        lab.assert_right(number, lab.decode.complete(request, max_tokens=tokens), answer)

    requests = [lab.prefill.prefill(lab.request(number)) for _ in range(clients)]
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(ask, requests))
    assert lab.decode.metrics()["num_preemptions_total"], "no request was pre-empted"


def summary(server):
    metrics = server.metrics()
    names = ["ferrywire_failed_loads", "ferrywire_expired_holds", "num_preemptions"]
    return ", ".join(f"{metrics[f'{name}_total']:.0f} {name}" for name in names)


def speed(lab):
    nixl = lab.serve(("kv_producer", 1, "NixlConnector"), ("kv_consumer", 1, "NixlConnector"))
    pairs = {"ferrywire": (lab.prefill, lab.decode), "NIXL": nixl}
    for number in (LENGTHS.index(100), LENGTHS.index(600)):
        times = {name: [] for name in pairs}
        for _ in range(16):
            for name, (prefill, decode) in pairs.items():
                start = time.perf_counter()
                request = prefill.prefill(lab.request(number))
                handed = time.perf_counter()
                reply = decode.complete(request, max_tokens=1)
                times[name].append((time.perf_counter() - start, time.perf_counter() - handed))
                first = lab.answers[number]["choices"][0]["token_ids"][:1]
                assert reply["choices"][0]["token_ids"] == first
                # Servers poll for a while after a request, and would take the next one's cores.
                time.sleep(1.2)
        for name, pair in pairs.items():
            assert pair[1].metrics()["external_kv_transfer"] >= 15 * LENGTHS[number]
            # The first request makes the connection.
            whole, last = (1e3 * statistics.median(it) for it in zip(*times[name][1:], strict=True))
            say(
                f"{name}, {LENGTHS[number]} tokens: first token in {whole:.1f} ms, "
                f"{last:.1f} of them at the decode server"
            )


def main():
    checks = {check.__name__: check for check in (sizes, storm, speed, weights)}
    if unknown := set(sys.argv[1:]) - set(checks):
        sys.exit(f"there is no check {unknown.pop()!r}; choose from {', '.join(checks)}")
    folder = Path(tempfile.mkdtemp(prefix="vllm-check."))
    say(f"the servers' logs are in {folder}")
    plugin = folder / "torch_platform-1.dist-info"
    plugin.mkdir()
    (plugin / "METADATA").write_text("Name: torch_platform\nVersion: 1\n")
    (plugin / "entry_points.txt").write_text(
        "[vllm.platform_plugins]\ntorch = torch_platform:name\n"
    )
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.ExitStack() as cleanup:
        lab = Lab(folder, cleanup)
        for name in sys.argv[1:] or checks:
            checks[name](lab)
    say("passed")


if __name__ == "__main__":
    main()
