"""The projects that ship with Stretto."""

from pathlib import Path

DEMO = Path(__file__).parent / "demo"
STARTER = Path(__file__).parent / "starter"
