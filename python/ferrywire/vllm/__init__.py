"""`FerrywireConnector`, which carries KV caches from vLLM's prefill servers to its decode servers.

vLLM finds it through this package's entry point. Only `_connector` and `_metrics` import vLLM.
"""


def register() -> None:
    """Make the connector known to vLLM, which calls this in each of its processes."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    KVConnectorFactory.register_connector(
        "FerrywireConnector", f"{__name__}._connector", "FerrywireConnector"
    )
