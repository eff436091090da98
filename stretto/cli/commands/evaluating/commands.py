"""`stretto eval` and `stretto tune`, and `stretto resume` for their runs."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from stretto.batch.progress import Progress
from stretto.cli.attending import budget_flag, cancelling_on_interrupt, ending_of
from stretto.cli.commands.evaluating.page import page
from stretto.cli.commands.evaluating.report import report
from stretto.cli.connecting import load_steps, open_client, step_named
from stretto.cli.failures import FAILED
from stretto.cli.inputs import read_budget, read_context
from stretto.cli.options import Context, JsonFlag, ProjectFolder, TaskQueue
from stretto.cli.output import command, note
from stretto.cli.views.each_progress import showing
from stretto.client.evaluation import scoring, tuning
from stretto.client.evaluation.finishing import finish
from stretto.client.evaluation.series import Series, SeriesOptions
from stretto.client.handle import Handle
from stretto.core.data.errors import UsageError
from stretto.core.data.failures import RunFailed


@Parameter(name="*")
@dataclass(kw_only=True)
class Shared:
    """The options of both.

    Args:
        cases: A file of cases, or a folder or quoted glob, as for `run --each`.
        runs: Take these recorded runs as the cases. With no id: the latest 100 that completed.
        expect: The column with the right answer. The step never sees it.
        field: The part of the output to compare.
        fresh: Draw new answers, rather than reuse earlier ones.
        allow: Let this step act where it has no recorded result. Can be repeated.
        budget: Stop once this evaluation has paid so much.
        budget_tokens: Stop at this many tokens.
        concurrency: How many cases run at once.
        id: Keep this evaluation apart from the step's others, under this id.
    """

    cases: Path | None = None
    runs: Annotated[list[str] | None, Parameter(consume_multiple=True, metavar="ID")] = None
    expect: Annotated[str | None, Parameter(metavar="COLUMN")] = None
    field: str | None = None
    fresh: bool = False
    allow: Annotated[list[str] | None, Parameter(metavar="STEP")] = None
    budget: Annotated[float | None, Parameter(metavar="USD")] = None
    budget_tokens: Annotated[int | None, Parameter(metavar="N")] = None
    context: Context = None
    concurrency: int | None = None
    id: str | None = None
    task_queue: TaskQueue = None
    project: ProjectFolder = None
    json: JsonFlag = False


async def evaluate(
    name: str,
    /,
    *,
    judge: Annotated[str | None, Parameter(metavar="STEP")] = None,
    model: Annotated[list[str] | None, Parameter(metavar="PROVIDER:MODEL")] = None,
    repeat: int = 1,
    min_score: float | None = None,
    html: Path | None = None,
    shared: Shared | None = None,
) -> int:
    """Score a step on cases. Calls that an earlier evaluation has made are not paid for again.

    Args:
        name: A step of the project.
        judge: A step that says yes or no to each answer, or gives it 0 to 1.
        model: Use this model for every agent. Give it twice or more to compare.
        repeat: Take this many samples of each case.
        min_score: Exit with 1 if any variant scores less. From 0 to 1.
        html: Write a page with score against cost, and the cases side by side.
    """
    if min_score is not None and not 0 <= min_score <= 1:
        raise UsageError(f"--min-score is {min_score:g}. Give a share from 0 to 1, such as 0.9.")
    if html and (html.is_dir() or not html.parent.is_dir()):
        raise UsageError(f"--html {html} can't be written. Name a file in a folder that exists.")
    if html and html.is_file() and html.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"--html would overwrite {html}, which is no page. Name an .html file.")
    terms = {"judge": judge, "models": model, "repeat": repeat}
    found = await _carry_out(scoring.evaluate, name, shared, **terms)
    if html:
        html.write_text(page(found), "utf-8")
        note(f"Wrote {html}")
    short = [each.name for each in found.variants if each.score < (min_score or 0) - 1e-9]
    if short:
        note(f"Under --min-score {min_score:g}: {', '.join(short)}")
    return FAILED if short else 0


async def tune(
    name: str, /, *, agreement: float = 0.95, confidence: float = 0.95, shared: Shared | None = None
) -> None:
    """Find the cheapest thresholds that keep a cascade in agreement with its last stage.

    Args:
        name: A cascade whose stages have a `score`.
        agreement: The share of inputs that must get the last stage's answer.
        confidence: How sure that must be.
    """
    await _carry_out(tuning.tune, name, shared, agreement=agreement, confidence=confidence)


async def finished(client: Any, id: str, request: Any, step: Any, options: Any, json: bool) -> int:
    """`options` are those of `stretto resume`."""
    report(await finish(client, id, request, step, options, attend=_attend), step, json=json)
    return 0


async def _carry_out(work: Any, name: str, shared: Shared | None, **terms: Any) -> Any:
    shared = shared or Shared()
    options: Any = {k: v for k, v in vars(shared).items() if k in SeriesOptions.__annotations__}
    options["budget"] = read_budget(shared.budget, shared.budget_tokens)
    options["context"] = read_context(shared.context or ())
    step = step_named(name, project := load_steps(shared.project))
    if terms.get("judge"):
        terms["judge"] = step_named(terms["judge"], project)
    async with open_client(project, shared.task_queue, named=shared.project) as client:
        if shared.runs == []:
            where = shared.task_queue or project.folder
            runs = await client.runs(status="completed", step=name, project=where, limit=100)
            options["runs"] = [run.id for run in runs]
        found = await work(Series(client, step, shared.cases, options, _attend), **terms)
    report(found, step, json=shared.json)
    return found


async def _attend(handle: Handle[Any], label: str, progress: Progress) -> None:
    note(f"run {handle.id}: {label}")
    again = command("resume", handle.id)
    with cancelling_on_interrupt(handle, again), showing(progress, handle) as paused:
        result = await ending_of(handle, paused)
    if error := result.error:
        flag = f" {budget_flag(error)}" * (error.kind == "budget")
        move = "Fix that, and ask again." if error.kind == "config" else f"To go on: {again}{flag}"
        message = f"{error.message}\n  What has finished is kept. {move}"
        result.error = error.model_copy(update={"message": message})
        raise RunFailed(result)
