"""The connector in vLLM's scheduler: which requests hold pages, and which load them."""

import logging
from typing import Any

from ._orders import Card, Hold, Load
from ._ticket import Refused, Ticket, fingerprint, signing_key

# Under vLLM's logger, which is the one that a server has set up.
log = logging.getLogger("vllm.ferrywire")

# vLLM's page for tokens that have left a sliding window.
NULL_PAGE = 0


class Scheduler:
    def __init__(self, cards: list[Card], block_size: int, token: str, loads: bool) -> None:
        self._ranks = [card.rank for card in cards]
        self._cache = cards[0].cache
        self._block_size = block_size
        self._key = signing_key(token)
        self._may_load = loads
        self._last_number = 0
        self._holds: list[Hold] = []
        self._loads: list[Load] = []
        # Of requests that have yet to be given pages.
        self._tickets: dict[str, Ticket] = {}
        self._computed: dict[str, int] = {}

    def take_orders(self) -> tuple[list[Hold], list[Load]]:
        orders = self._holds, self._loads
        self._holds, self._loads = [], []
        return orders

    def tokens_to_load(self, request: Any, computed: int) -> int:
        if self._ticket_of(request) is None:
            return 0
        self._computed[request.request_id] = computed
        return max(0, len(request.prompt_token_ids) - computed)

    def pages_allocated(self, request: Any, pages: list[int], tokens: int) -> None:
        """Start the request's one load. After a failure or a pre-emption, vLLM computes the KV."""
        ticket = self._ticket_of(request)
        if ticket is None:
            return
        del self._tickets[request.request_id]
        # vLLM may take fewer tokens than were offered, and then leaves out the last ones.
        start = self._computed.pop(request.request_id, 0)
        places = range(start // self._block_size, self._pages_for(start + tokens))
        wanted = {it: pages[it] for it in places if pages[it] != NULL_PAGE} if tokens else {}
        mark = fingerprint(request, self._cache) if wanted else ""
        self._loads.append(Load(request.request_id, ticket, mark, wanted))

    def request_finished(
        self, request: Any, pages: list[int], may_hold: bool
    ) -> dict[str, Any] | None:
        """Give the parameters for a decode server, if the pages are to be held for one."""
        self.pages_allocated(request, pages, 0)
        if not (may_hold and _params(request).get("do_remote_decode") and _is_plain(request)):
            return None
        self._last_number += 1
        held = pages[: self._pages_for(len(request.prompt_token_ids))]
        mark = fingerprint(request, self._cache)
        self._holds.append(Hold(request.request_id, self._last_number, mark, held))
        return Ticket(self._last_number, self._ranks, self._cache).to_params(self._key)

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self._block_size)

    def _ticket_of(self, request: Any) -> Ticket | None:
        params = _params(request)
        if params.get("do_remote_prefill"):
            params["do_remote_prefill"] = False
            self._admit(request, params)
        return self._tickets.get(request.request_id)

    def _admit(self, request: Any, params: dict[str, Any]) -> None:
        ticket = None
        try:
            ticket = Ticket.from_params(params, self._key)
            ticket.check_cache(self._cache)
            if not self._may_load:
                raise Refused("this server's kv_role is kv_producer")
            if not _is_plain(request):
                raise Refused("its prompt has embeddings")
        except Refused as why:
            log.error(
                "Refusing the KV of request %r, and computing it: %s", request.request_id, why
            )
            if ticket is not None:
                self._loads.append(Load(request.request_id, ticket, "", {}))
        else:
            self._tickets[request.request_id] = ticket


def _params(request: Any) -> dict[str, Any]:
    params = request.kv_transfer_params
    return params if isinstance(params, dict) else {}


def _is_plain(request: Any) -> bool:
    """Whether its tokens say what its KV is."""
    return bool(request.prompt_token_ids) and request.prompt_embeds is None
