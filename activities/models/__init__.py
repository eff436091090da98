"""Model APIs: one file for each wire format, around one HTTP exchange."""

from stretto.activities.models.api import ModelApi, ModelRequest, ToolDraft
from stretto.activities.models.providers import provider_for, register_api

__all__ = ["ModelApi", "ModelRequest", "ToolDraft", "provider_for", "register_api"]
