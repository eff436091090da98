"""`stretto demo`."""

import uuid
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from stretto.bundled import DEMO
from stretto.cli.connecting import load
from stretto.cli.inputs import read_file
from stretto.cli.options import JsonFlag, Model
from stretto.cli.output import command, note
from stretto.core.data.plain import as_text
from stretto.core.data.settings import Settings

_PIPELINE = "blog-review-pipeline"


async def demo(
    document: Annotated[Path | None, Parameter(allow_leading_hyphen=True)] = None,
    /,
    *,
    model: Model = None,
    id: str | None = None,
    json: JsonFlag = False,
) -> int:
    """Three reviewers read a document in parallel, then a synthesiser and an editor follow.

    Args:
        document: A text file to review; - is stdin. Default: a bundled post.
        id: The run's id. Given again, it resumes that run.
    """
    from stretto.cli.attending import attend
    from stretto.client.opening import connect
    from stretto.project import load_settings

    post = as_text(read_file(document or DEMO / "post.md"))
    id = id or f"demo-{uuid.uuid4().hex[:6]}"
    chosen = [*([document] if document else []), *(["--model", model] if model else [])]
    steps = load(DEMO).steps
    with ExitStack() as stack:
        if model:
            settings = load_settings(Path.cwd())
            note(f"Reviewing with the model {model}.")
        else:
            settings, model = _scripted(stack, post), "scripted:demo"
            note(
                "Reviewing with scripted replies, on a real Temporal server: no model is called. "
                "For a real review, add --model, such as --model openai:gpt-6-luna"
            )
        async with connect(steps=steps, settings=settings) as client:
            handle = await client.start(_PIPELINE, post, id=id, model=model)
            status = await attend(handle, json=json, again=command("demo", *chosen, "--id", id))
    if handle.url:
        note(f"\nSee the run in Temporal's web UI: {handle.url}")
    note("Write a workflow of your own: stretto init")
    return status


def _scripted(stack: ExitStack, post: str) -> Settings:
    from stretto.bundled.replies import script
    from stretto.core.data.settings import Price
    from stretto.testing import Models

    models = stack.enter_context(Models())
    script(models, post)
    free = Price(input=0, output=0)
    return Settings(providers={"scripted": models.provider()}, prices={"scripted:demo": free})
