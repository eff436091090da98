"""Python steps. A workflow or an agent's `tools` can name any of them."""

import os

from stretto import StepError, step


@step
def sign(text: str) -> str:
    """Put the author's name under the text."""
    if not (author := os.environ.get("AUTHOR")):
        # On purpose, so that you see a resume: the two model calls before this are not repeated.
        raise StepError("the starter's last step needs your name. Set it: export AUTHOR=yourname")
    return f"{text}\n\nBy {author}"
