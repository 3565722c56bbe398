"""The `ClientApp` for Flower's own SuperNode, which names the registry's home in its config."""

from ..protocol.flower import Context
from .app import build_app
from .home import RegistryHome
from .registry import DurableRegistry


def _open_registry(context: Context) -> DurableRegistry:
    config = context.node_config  # the operator's; the run's config is the coordinator's
    return DurableRegistry(RegistryHome(str(config["home"])), str(config.get("device", "auto")))


app = build_app(_open_registry)
