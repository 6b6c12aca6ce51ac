"""vLLM's KV connector `FerrywireConnector`, and its weight-transfer backend `ferrywire`.

vLLM finds them through this package's entry point. Only `_connector`, `_metrics` and `weights`
import vLLM.
"""

import functools


def register() -> None:
    """Make both known to vLLM, which calls this in each of its processes."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    KVConnectorFactory.register_connector(
        "FerrywireConnector", f"{__name__}._connector", "FerrywireConnector"
    )
    register_weights()


@functools.cache
def register_weights() -> None:
    """Make the weight backend known, once."""
    from vllm.distributed.weight_transfer import factory

    module = f"{__name__}.weights"
    workers, trainers = factory.WeightTransferEngineFactory, factory.WeightTransferTrainerFactory
    workers.register_engine("ferrywire", module, "FerrywireWorkerEngine")
    trainers.register_engine("ferrywire", module, "FerrywireTrainerEngine")
