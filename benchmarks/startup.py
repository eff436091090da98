"""How long the command takes, against importing the libraries that it can't do without."""

import statistics
import sys

from lab import STRETTO, Lab
from markdown import duration, table
from targets import Target

IMPORTS = "import temporalio.client, temporalio.worker, pydantic, httpx"


def startup(lab: Lab, rounds: int | None) -> list[Target]:
    agents = lab.folder / "startup" / "agents"
    agents.mkdir(parents=True)
    (agents / "assistant.md").write_text("---\nmodel: openai:quick\n---\nassistant\n")
    commands = {
        f'`python -c "{IMPORTS}"`': ([sys.executable, "-c", IMPORTS], ""),
        "`stretto run`, one call": ([STRETTO, "run", "assistant", "hi"], "assistant(hi)"),
        "`stretto --help`": ([STRETTO, "--help"], "resume"),
    }
    samples: dict[str, list[float]] = {title: [] for title in commands}
    for _ in range(1 + (rounds or 9)):
        for title, (command, expected) in commands.items():
            seconds, output = lab.timed(command, agents.parent)
            assert expected in output, f"{title} printed {output!r}"
            samples[title].append(seconds)
    medians = {title: statistics.median(each[1:]) for title, each in samples.items()}
    table("Start-up", ["Command", "Time"], [[t, duration(s)] for t, s in medians.items()])
    imports, run, usage = medians.values()
    return [
        Target("`stretto run`: time against the imports", run / imports, most=1.6),
        Target("`stretto --help`: time against the imports", usage / imports, most=0.5),
    ]
