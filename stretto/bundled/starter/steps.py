"""Python steps. A workflow or an agent's `tools` can name any of them."""

from stretto import step


@step
def count(text: str) -> str:
    """Put the number of words under the text."""
    return f"{text}\n\n({len(text.split())} words)"
