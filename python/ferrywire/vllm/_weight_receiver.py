"""A worker's half of the weight backend."""

import collections
import contextlib
from collections.abc import Callable, Iterator

import torch

from .. import Engine, Error, Timeout
from ._buckets import Manifest, Weights, unpack
from ._invitation import Invitation

# The trainer may wait `timeout` for another worker to start, as long for it to go on, and then its
# engine's own timeout before it counts that worker as lost.
_LOSS_SECONDS = 60


class WeightReceiver:
    """Subscribed to one trainer. It owns the engine, and closes that if anything fails."""

    def __init__(self, engine: Engine, invitation: Invitation, device: torch.device) -> None:
        self._engine, self._invitation = engine, invitation
        try:
            self._trainer = engine.connect(invitation.address)
            listed = self._trainer.region(invitation.manifest)
            text = bytearray(listed.nbytes)
            self._trainer.read(engine.register(text, shared=False), 0, listed, 0, len(text)).wait()
            self._manifest = Manifest.decode(text)
            size = self._manifest.bucket_bytes
            self._bucket = torch.empty(size, dtype=torch.uint8, device=device)
            self._tensors = engine.register_tensors({"bucket": self._bucket}, writable=False)
            self._subscription = self._trainer.subscribe(
                invitation.bucket, self._tensors, relay=True
            )
        except BaseException:
            engine.close()
            raise

    def serves(self, invitation: Invitation) -> bool:
        return invitation == self._invitation and not self._trainer.closed

    def start(self) -> None:
        """Tell the trainer to wait for this worker again, if it has missed an update."""
        with contextlib.suppress(Timeout):
            self._subscription.wait(0)

    def receive(self, load_weights: Callable[[Weights], object]) -> None:
        weights = unpack(self._manifest, self._fills(), self._bucket)
        try:
            load_weights(weights)
            # A model may stop early, and the trainer and other workers still count on this one.
            collections.deque(weights, maxlen=0)
        except BaseException:
            self.close()
            raise

    def _fills(self) -> Iterator[None]:
        first = None
        for place in range(self._manifest.buckets):
            version = self._subscription.receive(2 * self._invitation.timeout + _LOSS_SECONDS)
            if first is None:
                first = version - version % self._manifest.buckets
            if version != first + place:
                raise Error("this worker fell behind the trainer, and has missed some weights")
            yield

    def close(self) -> None:
        self._subscription.close()
        self._engine.close()
