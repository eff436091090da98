"""`stretto run`."""

from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from stretto.cli.connecting import load_for, open_client, step_named
from stretto.cli.inputs import Terms, read_input, read_terms
from stretto.cli.options import Detach, JsonFlag, ProjectFolder, TaskQueue
from stretto.core.data.errors import UsageError


async def run(
    name: str,
    input: str | None = None,
    /,
    *,
    input_file: Annotated[Path | None, Parameter(allow_leading_hyphen=True)] = None,
    file: list[Path] | None = None,
    id: str | None = None,
    terms: Terms | None = None,
    conversation: str | None = None,
    each: Path | None = None,
    out: Path | None = None,
    key: str | None = None,
    concurrency: int | None = None,
    sample: Annotated[int | None, Parameter(metavar="N")] = None,
    detach: Detach = False,
    task_queue: TaskQueue = None,
    project: ProjectFolder = None,
    json: JsonFlag = False,
) -> int:
    """Run a step of the project. Only its output goes to stdout.

    Args:
        name: An agent, a workflow, or a step in steps.py.
        input: The input, as text. Put -- before one that starts with a hyphen.
        input_file: Read the input from this file; - is stdin. A .json file is parsed.
        file: Attach this file. Can be repeated.
        id: The run's id. Given again, it attaches to that run, or resumes it.
        conversation: Make this the next turn of the conversation of this name.
        each: Run once for each row of this file, or each file of this folder or quoted glob.
        out: With --each: the .jsonl or .csv file for the results.
        key: With --each: the column that names a row.
        concurrency: With --each: how many rows run at once.
        sample: With --each: run only so many rows, and estimate the bill. A resume runs the rest.
    """
    if each is None and (out or key or concurrency is not None or sample is not None):
        raise UsageError("--out, --key, --concurrency and --sample go with --each. Add it.")
    if sample is not None and (sample < 1 or detach):
        raise UsageError("--sample takes 1 or more rows, and waits for them: leave out --detach.")
    if each and (input is not None or input_file or file or conversation):
        raise UsageError("with --each, the rows are the input. Leave out any other.")
    options, loaded = read_terms(terms), load_for(name, project, task_queue)
    kind = step_named(name, loaded).input_type if loaded and input_file else Any
    given = read_input(input, input_file, file or (), kind)

    from stretto.cli.attending import attend

    async with open_client(loaded, task_queue, named=project, detach=detach) as client:
        if each:
            from stretto.cli.each import run_each

            options |= {"key": key, "concurrency": concurrency, "detach": detach, "json": json}
            return await run_each(client, name, each=each, out=out, sample=sample, id=id, **options)
        handle = await client.start(name, given, id=id, conversation=conversation, **options)
        return await attend(handle, json=json, detach=detach, project=project if loaded else None)
