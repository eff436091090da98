"""Test workflows against scripted models: no key, no network and no cost."""

from stretto.testing.log import Request
from stretto.testing.models import Models
from stretto.testing.replies import Cut, Fail, Gate, Raw, Say, Stall, Use
lazy from stretto.testing.sandbox import Sandbox  # Models alone needs no Temporal

__all__ = ["Cut", "Fail", "Gate", "Models", "Raw", "Request", "Sandbox", "Say", "Stall", "Use"]
