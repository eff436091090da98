"""Makes a stage's input from what came before it."""

from collections.abc import Mapping
from typing import Any

from stretto.core.data.results import Result
from stretto.core.data.values import Value
from stretto.core.steps.prompts import prompt_input, render
from stretto.core.wire.plans import Feed, Labels
from stretto.workflows.runtime.scope import Scope


async def feed(
    how: Feed,
    current: Value,
    initial: Value,
    earlier: Mapping[str, Result[Any]],
    previous: Result[Any] | None,
    scope: Scope,
    labels: Labels,
) -> Value:
    """`current` is what the stage would get without a prompt or a handoff mode."""
    if how.prompt is None and how.handoff == "artifacts":
        return current
    files = [] if how.handoff == "none" else current.files
    if how.handoff == "files":
        files = [file.model_copy(update={"source": None}) for file in files]
    previous = previous or Result(
        output=current.data, text=current.prompt, files=current.files, origin=current.origin
    )
    if how.prompt is None:
        return Value(**current.model_dump(include={"data", "text", "form", "origin"}), files=files)
    if isinstance(how.prompt, str):
        text = render(how.prompt, initial, previous, list(earlier.values()), earlier)
        return Value(data=text, files=files)
    made = await scope(how.prompt, prompt_input(initial, previous, earlier), labels(how.prompt))
    prose = None if made.text == Result.of(made.output).text else made.text
    return Value(data=made.output, text=prose, files=made.files or files, origin=made.origin)
