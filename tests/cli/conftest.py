import textwrap

import pytest

REVIEW = {
    "agents/draft.md": "---\nmodel: openai:draft\n---\nDraft.",
    "agents/edit.md": "---\nmodel: anthropic:edit\n---\nEdit.",
    "workflows/review.md": "---\nstages:\n  - step: draft\n  - step: edit\n---\n",
}


@pytest.fixture
def write(tmp_path):
    """`write({"steps.py": "..."})` adds files to the folder in which commands start."""

    def write_files(files, folder=tmp_path):
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(textwrap.dedent(text))
        return folder

    return write_files


@pytest.fixture
def review(write):
    """A project whose workflow `review` calls the models `draft` and then `edit`."""
    return write(REVIEW)


@pytest.fixture
def read_until():
    """`read_until(process.stderr, "text")` gives the first line that holds the text."""

    def read(stream, text):
        seen = []
        for line in stream:
            if text in line:
                return line
            seen.append(line)
        raise AssertionError(f"{text!r} never came in: {''.join(seen)}")

    return read
