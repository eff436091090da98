"""How long a new process takes to find what a step depends on, in a project of 200 modules."""

import statistics
import sys

from lab import Lab
from markdown import duration, table
from targets import Target

MODULES = 200

FUNCTION = '''
def {name}(text: str, width: int = 80) -> str:
    """Tidies a text."""
    words = [word.strip() for word in text.split() if len(word) < LIMIT]
    return " ".join(words)[:width]
'''
MEASURE = """
import time
import steps
began = time.perf_counter()
from stretto.core.code.dependencies import dependencies
parts = dependencies(steps.job.__wrapped__).parts
print(time.perf_counter() - began, len(parts))
"""


def dependencies(lab: Lab, rounds: int | None) -> list[Target]:
    """Each module has ten functions. Of those that it reaches, the step uses one and a constant."""
    folder = lab.folder / "dependencies"
    folder.mkdir()
    for number in range(MODULES):
        functions = "".join(FUNCTION.format(name=f"tidy{n}") for n in range(10))
        (folder / f"part{number}.py").write_text(f"LIMIT = {number}\n{functions}")
    medians = {}
    for reached in (20, MODULES):
        imports = "".join(f"import part{number}\n" for number in range(MODULES))
        calls = "".join(f"    text = part{number}.tidy5(text)\n" for number in range(reached))
        source = f"from stretto import step\n{imports}@step\ndef job(text):\n{calls}"
        (folder / "steps.py").write_text(source)
        samples = []
        for _ in range(rounds or 9):
            seconds, parts = lab.timed([sys.executable, "-c", MEASURE], folder)[1].split()
            assert int(parts) == 1 + 2 * reached
            samples.append(float(seconds))
        medians[reached] = statistics.median(samples)
    rows = [[str(reached), duration(seconds)] for reached, seconds in medians.items()]
    table("A step's dependencies", ["Modules that it reaches", "Time"], rows)
    return [Target("Dependencies in all 200 modules", medians[MODULES], most=0.05, unit=" s")]
