"""The options that several commands share, as annotations."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

RunId = Annotated[str, Parameter(help="The run's id, as `stretto runs` lists it.")]
ProjectFolder = Annotated[
    Path | None, Parameter(metavar="DIR", help="The project's folder. Default: the current one.")
]
JsonFlag = Annotated[bool, Parameter(help="Print JSON, also for a failure.")]
Model = Annotated[
    str | None, Parameter(metavar="PROVIDER:MODEL", help="Use this model for every agent.")
]
BudgetUsd = Annotated[
    float | None, Parameter(metavar="USD", help="Stop at this cost, earlier tries included.")
]
Context = Annotated[
    list[str] | None,
    Parameter(metavar="KEY=VALUE", help="A value for Context.values, or a JSON object of them."),
]
TaskQueue = Annotated[
    str | None, Parameter(metavar="QUEUE", help="Run on the standing workers of this queue.")
]
Detach = Annotated[
    bool, Parameter(help="Leave the run to `stretto worker`, print its id and return.")
]
