"""The connector's scheduler and workers on real engines, with the test in vLLM's place."""

import itertools
import json
import logging
import time
import types

import numpy as np
import pytest
from support import run_python

import ferrywire
from ferrywire.vllm._heads import heads_of, shares
from ferrywire.vllm._layers import as_cache
from ferrywire.vllm._orders import Card
from ferrywire.vllm._scheduler import Scheduler
from ferrywire.vllm._ticket import Rank, Refused, Ticket
from ferrywire.vllm._worker import Worker

torch = pytest.importorskip("torch")

BLOCK, PAGES, LAYERS, CONTENT = 4, 12, 3, 6
PROMPT = list(range(10))
TOKEN = "sesame"


class Server:
    """`whole` is the cache that one rank would have. Each rank has its own heads of it."""

    def __init__(self, ranks, whole, timeout=60, token=TOKEN, order=(0, 1, 2, 3), **facts):
        self.heads = whole.shape[2]
        self.caches, self.workers, self.engines, cards = [], [], [], []
        for rank in range(ranks):
            own = whole[:, :, heads_of(rank, ranks, self.heads)]
            layers = {
                f"layer {at}": it.permute(order)
                .clone(memory_format=torch.contiguous_format)
                .permute(order)
                for at, it in enumerate(own)
            }
            cache, layout = as_cache(layers, PAGES, self.heads, (rank, ranks))
            self.engines.append(ferrywire.Engine(token=token))
            self.workers.append(
                Worker(self.engines[-1], cache, (rank, ranks), loads=True, timeout=timeout)
            )
            self.caches.append(list(layers.values()))
            cards.append(Card(self.workers[-1].rank, {"model": "gpt"} | facts | layout))
        self.scheduler = Scheduler(cards, BLOCK, token, loads=True)
        self.freed, self.loaded, self.failed = [], [], []

    def step(self, finished=()):
        holds, loads = self.scheduler.take_orders()
        for worker in self.workers:
            worker.hold(holds)
            worker.load(loads)
            results = worker.take_results(finished)
            self.freed += results.freed
            self.loaded += results.loaded
            self.failed += results.failed

    def until_all_report(self, reports, name):
        deadline = time.monotonic() + 60
        while reports.count(name) < len(self.workers):
            assert time.monotonic() < deadline
            self.step()
            time.sleep(0.001)

    def prefill(self, name, pages, prompt=PROMPT):
        asked = request(name, {"do_remote_decode": True}, prompt)
        params = self.scheduler.request_finished(asked, pages, may_hold=True)
        return json.loads(json.dumps(params))

    def decode(self, name, params, pages, prompt=PROMPT, computed=0):
        asked = request(name, dict(params), prompt)
        tokens = self.scheduler.tokens_to_load(asked, computed)
        self.scheduler.pages_allocated(asked, pages, tokens)
        self.step()
        # As after a failed load or a pre-emption.
        assert self.scheduler.tokens_to_load(asked, 0) == 0
        return tokens

    def holds(self, whole):
        return all(
            torch.equal(
                torch.stack(cache), whole[:, :, heads_of(rank, len(self.caches), self.heads)]
            )
            for rank, cache in enumerate(self.caches)
        )

    def close(self):
        for worker in self.workers:
            worker.close()


def request(name, params, prompt=PROMPT, **fields):
    plain = {"prompt_embeds": None, "lora_request": None, "mm_features": [], "cache_salt": None}
    return types.SimpleNamespace(
        request_id=name, kv_transfer_params=params, prompt_token_ids=prompt, **plain | fields
    )


def kv(heads=4, filled=True):
    shape = (LAYERS, PAGES, heads, BLOCK, CONTENT)
    return torch.arange(1, np.prod(shape) + 1, dtype=torch.float32).reshape(shape) * filled


@pytest.fixture
def serve():
    servers = []
    yield lambda *arguments, **named: servers.append(Server(*arguments, **named)) or servers[-1]
    for server in servers:
        server.close()


def test_shares_cover_every_decode_head_once_and_reach_every_prefill_rank():
    for heads, prefills, decodes in itertools.product(
        [1, 2, 4, 8], [1, 2, 4, 8, 16], [1, 2, 4, 16]
    ):
        every = shares(heads, prefills, decodes)
        assert {it.prefill_rank for it in every} == set(range(prefills))
        for rank in range(decodes):
            wanted = heads_of(rank, decodes, heads)
            got = [
                (wanted[here], heads_of(it.prefill_rank, prefills, heads)[there])
                for it in every
                if it.decode_rank == rank
                for here, there in zip(it.decode_heads, it.prefill_heads, strict=True)
            ]
            assert sorted(got) == [(head, head) for head in wanted]


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3)])
@pytest.mark.parametrize(
    ("heads", "prefills", "decodes"),
    # One head is how MLA looks.
    [(4, 1, 1), (4, 2, 1), (4, 1, 4), (6, 2, 3), (2, 4, 1), (2, 1, 4), (1, 2, 1), (1, 1, 2)],
)
def test_a_prompts_pages_arrive_between_any_counts_of_ranks(serve, heads, prefills, decodes, order):
    source, expected = kv(heads), kv(heads, filled=False)
    prefill, decode = serve(prefills, source, order=order), serve(decodes, expected, order=order)
    # The first page is in the decode server's own prefix cache, and the last holds no prompt.
    params = prefill.prefill("p", [7, 2, 5, 9])
    assert TOKEN not in str(params)
    assert decode.decode("d", params, [1, 8, 3], computed=BLOCK) == len(PROMPT) - BLOCK
    prefill.until_all_report(prefill.freed, "p")
    decode.until_all_report(decode.loaded, "d")
    expected[:, [8, 3]] = source[:, [2, 5]]
    assert decode.holds(expected)
    assert not decode.failed
    sent = sum(sum(it.take_measurements().get("bytes", [])) for it in prefill.workers)
    assert sent == sum(cache[0][:2].nbytes * LAYERS for cache in decode.caches)


def test_a_load_that_vllm_shortens_keeps_its_first_pages(serve):
    source, expected = kv(), kv(filled=False)
    prefill, decode = serve(1, source), serve(1, expected)
    asked = request("d", prefill.prefill("p", [7, 2, 5]))
    assert decode.scheduler.tokens_to_load(asked, 0) == len(PROMPT)
    decode.scheduler.pages_allocated(asked, [8, 3], BLOCK + 1)
    prefill.step()
    decode.until_all_report(decode.loaded, "d")
    expected[:, [8, 3]] = source[:, [7, 2]]
    assert decode.holds(expected)


def assert_load_fails(decode, params, caplog, words, prompt=PROMPT):
    decode.decode("again", params, [4, 5, 6], prompt)
    decode.until_all_report(decode.loaded, "again")
    assert decode.failed == ["again"]
    assert not any(layer[4:7].any() for layer in decode.caches[0])
    assert words in caplog.text


def test_a_ticket_serves_once(serve, caplog):
    prefill, decode = serve(1, kv()), serve(1, kv(filled=False))
    params = prefill.prefill("p", [1, 2, 3])
    decode.decode("d", params, [1, 2, 3])
    prefill.until_all_report(prefill.freed, "p")
    assert_load_fails(decode, params, caplog, "has freed the pages")


def test_a_ticket_serves_no_other_prompt(serve, caplog):
    prefill, decode = serve(1, kv()), serve(1, kv(filled=False))
    params = prefill.prefill("p", [1, 2, 3])
    prefill.step()
    assert_load_fails(decode, params, caplog, "another prompt", PROMPT[::-1])


def test_pages_that_nobody_asks_for_are_freed_after_the_timeout(serve, caplog):
    prefill, decode = serve(1, kv(), timeout=0.05), serve(1, kv(filled=False))
    params = prefill.prefill("p", [1, 2, 3])
    prefill.until_all_report(prefill.freed, "p")
    assert prefill.workers[0].take_measurements() == {"expired_holds": [1]}
    assert_load_fails(decode, params, caplog, "timed out")


def test_a_prefill_server_that_restarts_is_used_again_and_honours_no_old_ticket(
    serve, caplog, monkeypatch
):
    prefill, decode = serve(1, kv()), serve(1, kv(filled=False))
    decode.decode("d", prefill.prefill("p", [1, 2, 3]), [1, 2, 3])
    prefill.until_all_report(prefill.freed, "p")
    old = prefill.prefill("old", [1, 2, 3])
    prefill.close()
    monkeypatch.setenv("FERRYWIRE_LISTEN", prefill.engines[0].address)
    reborn = serve(1, kv())
    while decode.engines[0].peers():
        time.sleep(0.001)
    tickets = [reborn.prefill(name, [7, 8, 9]) for name in ("first", "second")]
    reborn.step()
    assert_load_fails(decode, old, caplog, "has restarted")
    decode.decode("new", tickets[1], [9, 10, 11])
    decode.until_all_report(decode.loaded, "new")
    assert torch.equal(decode.caches[0][0][9:], kv()[0, 7:10])


@pytest.mark.parametrize("ending", ["abort", "timeout"])
def test_a_load_that_ends_early_frees_its_pages_and_nothing_lands_later(serve, ending):
    blank = kv(filled=False)
    prefill, decode = serve(2, kv()), serve(1, blank, timeout=60 if ending == "abort" else 0.05)
    # The prefill server takes no step, as if it were paused.
    decode.decode("d", prefill.prefill("p", [1, 2, 3]), [1, 2, 3])
    decode.step(finished=["d"] if ending == "abort" else [])
    decode.until_all_report(decode.loaded, "d")
    prefill.until_all_report(prefill.freed, "p")
    assert decode.holds(blank)
    assert decode.failed == ["d"]


def test_a_request_that_needs_no_pages_still_frees_the_prefill_servers(serve):
    prefill, decode = serve(2, kv()), serve(2, kv(filled=False))
    assert decode.decode("hit", prefill.prefill("a", [1, 2, 3]), [1, 2, 3], computed=10) == 0
    unscheduled = request("aborted", prefill.prefill("b", [4, 5, 6]))
    assert decode.scheduler.request_finished(unscheduled, [], may_hold=False) is None
    decode.step()
    for name in "ab":
        prefill.until_all_report(prefill.freed, name)
    decode.step()
    assert not decode.loaded


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ({"model": "llama"}, "the model is 'gpt' at the prefill server and 'llama' here"),
        ({"order": (0, 2, 1, 3)}, "'heads, then tokens; 4 tokens of 6 values' at the prefill"),
        ({"token": "barley"}, "FERRYWIRE_TOKEN differs"),
    ],
)
def test_servers_that_differ_are_refused_with_both_values(serve, caplog, other, words):
    prefill, decode = serve(1, kv()), serve(1, kv(filled=False), **other)
    assert decode.decode("d", prefill.prefill("p", [1, 2, 3]), [1, 2, 3]) == 0
    assert [(it.levelno, words in it.message) for it in caplog.records] == [(logging.ERROR, True)]
    if "token" not in other:
        prefill.until_all_report(prefill.freed, "p")


def test_parameters_that_a_client_made_up_dial_nobody(serve):
    prefill, decode = serve(1, kv()), serve(1, kv(filled=False))
    params = prefill.prefill("p", [1, 2, 3])
    changed = params["ferrywire_ticket"].replace("[1,", "[2,")
    for change in (
        {"ferrywire_ticket": changed},
        {"ferrywire_ticket": 7},
        {"ferrywire_ticket": "\ud800"},
        {"ferrywire_signature": "é"},
    ):
        assert decode.decode("d", params | change, [1, 2, 3]) == 0
    assert decode.scheduler.tokens_to_load(request("d", "text"), 0) == 0
    assert not decode.engines[0].peers()


def test_with_no_token_a_ticket_names_only_this_host():
    def passed_on(address, key=b""):
        return Ticket.from_params(Ticket(1, [Rank(address, "")], {}).to_params(key), key)

    with ferrywire.Engine() as engine:
        for address in (engine.address, "[::1]:7"):
            assert passed_on(address).ranks == [(address, "")]
    for address in ("192.0.2.1:7", "host.invalid:7", "127.0.0.1:7,192.0.2.1:7", ""):
        assert passed_on(address, b"key")
        with pytest.raises(Refused, match="needs FERRYWIRE_TOKEN"):
            passed_on(address)


def test_a_cache_with_its_layers_interleaved_is_refused():
    layers = dict(enumerate(kv().transpose(0, 1).contiguous().transpose(0, 1)))
    with pytest.raises(ValueError, match="VLLM_KV_CACHE_LAYOUT"):
        as_cache(layers, PAGES, 4, (0, 1))


def test_the_package_imports_without_vllm():
    run_python("import sys, ferrywire.vllm; assert not {'vllm', 'torch'} & set(sys.modules)")
