"""`stretto completion`."""

from typing import Literal

from stretto.cli.app import app
from stretto.cli.output import emit


def completion(shell: Literal["bash", "zsh", "fish"], /) -> None:
    """Print a shell's completion script.

    Args:
        shell: The shell that will load it.
    """
    emit(app.generate_completion(shell=shell))
