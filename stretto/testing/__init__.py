"""Test workflows against scripted models: no key, no network and no cost."""

from typing import TYPE_CHECKING

from stretto.testing.log import Request
from stretto.testing.models import Models
from stretto.testing.replies import Cut, Fail, Gate, Raw, Say, Stall, Use

__all__ = ["Cut", "Fail", "Gate", "Models", "Raw", "Request", "Sandbox", "Say", "Stall", "Use"]

if TYPE_CHECKING:
    from stretto.testing.sandbox import Sandbox
else:

    def __getattr__(name: str) -> object:
        if name != "Sandbox":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from stretto.testing.sandbox import Sandbox  # Models alone needs no Temporal

        return Sandbox
