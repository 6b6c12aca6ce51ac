"""vLLM's weight-transfer backend `ferrywire`. A trainer imports `FerrywireTrainerInitInfo`."""

import collections
import math
import os
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from vllm.distributed.weight_transfer.base import (
    TrainerInitInfo,
    TrainerWeightTransferEngine,
    WeightTransferEngine,
    WeightTransferInitInfo,
    WeightTransferUpdateInfo,
)
from vllm.utils.network_utils import get_ip, join_host_port

from .. import Engine
from .._streams import is_torch_on_gpu
from . import register_weights
from ._buckets import Manifest, Parameter
from ._invitation import Invitation
from ._weight_receiver import WeightReceiver
from ._weight_sender import WeightSender

# A trainer does not load vLLM's plugins.
register_weights()


@dataclass
class FerrywireTrainerInitInfo(TrainerInitInfo):  # type: ignore[misc]
    """For `WeightTransferTrainerFactory.trainer_init`, whose `client` may be a list of clients."""

    backend: ClassVar[str] = "ferrywire"

    bucket_bytes: int = 256 << 20
    """The most that the trainer and each worker set aside."""
    timeout: float = 60
    """The seconds for which a server may keep the others waiting."""

    def __post_init__(self) -> None:
        if not (isinstance(self.bucket_bytes, int) and self.bucket_bytes > 0):
            raise ValueError(f"bucket_bytes is a whole number above 0, not {self.bucket_bytes!r}")
        if not 0 < self.timeout < math.inf:
            raise ValueError(f"timeout is a number of seconds above 0, not {self.timeout!r}")


class FerrywireTrainerEngine(TrainerWeightTransferEngine):  # type: ignore[misc]
    """Rank 0 sends. The other ranks only take part in gathering the parameters."""

    init_info_cls = FerrywireTrainerInitInfo
    _sender: WeightSender | None = None

    @classmethod
    def trainer_init(
        cls, init_info: FerrywireTrainerInitInfo, *, client: Any, source: Any = None
    ) -> Self:
        if source is None or not source.implements_iter_full():
            raise TypeError("the ferrywire backend needs a WeightSource that has iter_full()")
        for it in source.metadata:
            if it.owners is not None and 0 not in it.owners:
                raise ValueError(f"rank 0 sends every parameter, but does not own {it.name!r}")
        clients = list(client) if isinstance(client, list | tuple) else [client]
        if not clients:
            raise ValueError("the list of clients is empty")
        parameters = [Parameter(it.name, it.dtype, tuple(it.shape)) for it in source.metadata]
        manifest = Manifest.of(parameters, init_info.bucket_bytes)
        self = cls(client=client, source=source, is_sender=init_info.is_sender, rank=init_info.rank)
        if self.is_sender:
            device = torch.device("cuda" if is_torch_on_gpu() else "cpu")
            self._sender = WeightSender(
                _engine(), _token(), clients, manifest, device=device, timeout=init_info.timeout
            )
            try:
                self._sender.invite()
            except BaseException:
                self.shutdown()
                raise
        return self

    def send_weights(self, weight_version: str | None = None) -> None:
        """Update every server, and then raise an `ExceptionGroup` if any have failed."""
        if self.is_sender and self._sender is None:
            raise RuntimeError("the trainer's engine has been shut down")
        weights = self.source.iter_full()
        if self._sender is None:
            collections.deque(weights, maxlen=0)
        else:
            self._sender.send(weights, weight_version)

    def shutdown(self) -> None:
        if self._sender is not None:
            self._sender.close()
            self._sender = None


@dataclass
class _InitInfo(WeightTransferInitInfo):  # type: ignore[misc]
    invitation: str
    signature: str


@dataclass
class _UpdateInfo(WeightTransferUpdateInfo):  # type: ignore[misc]
    """Empty: all that decides what a worker loads comes from the trainer's engine."""


class FerrywireWorkerEngine(WeightTransferEngine):  # type: ignore[misc]
    """Receives the checkpoint's parameters, and passes them on to other workers."""

    init_info_cls = _InitInfo
    update_info_cls = _UpdateInfo
    _receiver: WeightReceiver | None = None

    def init_transfer_engine(self, init_info: _InitInfo) -> None:
        invitation = Invitation.from_info(init_info.invitation, init_info.signature, _token())
        if self._receiver is None or not self._receiver.serves(invitation):
            self.shutdown()
            self._receiver = WeightReceiver(_engine(), invitation, self.device)

    def start_weight_update(self) -> None:
        # Not at the top, as a trainer need not load vLLM's models.
        from vllm.model_executor.model_loader.reload import start_reload

        self._subscribed().start()
        _forget_partly_loaded_layers(self.model)
        start_reload(self.model)

    def receive_weights(self, update_info: _UpdateInfo) -> None:
        self._subscribed().receive(self.model.load_weights)

    def finish_weight_update(self) -> None:
        from vllm.model_executor.model_loader.reload import finish_reload

        finish_reload(self.model, self.model_config, self.device)

    def shutdown(self) -> None:
        if self._receiver is not None:
            self._receiver.close()
            self._receiver = None

    def _subscribed(self) -> WeightReceiver:
        if self._receiver is None:
            raise RuntimeError("no ferrywire trainer has called init_weight_transfer_engine")
        return self._receiver


def _forget_partly_loaded_layers(model: torch.nn.Module) -> None:
    """vLLM counts a layer's elements on from a failed update, and would then drop its last ones."""
    from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info

    for layer in model.modules():
        info = get_layerwise_info(layer)
        info.load_numel = 0
        info.loaded_weights.clear()


def _token() -> str:
    return os.environ.get("FERRYWIRE_TOKEN", "").strip()


def _engine() -> Engine:
    is_reached = _token() and "FERRYWIRE_LISTEN" not in os.environ
    return Engine(listen=join_host_port(get_ip(), 0) if is_reached else None)
