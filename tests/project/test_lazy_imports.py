"""`lazy import` in a project: its own modules are there once it has loaded, and libraries wait."""

import sys

from stretto.project.flows import FlowSource

FILES = {
    "steps.py": """
        lazy import this
        lazy import time
        lazy from shop.parts import Quote, quote as priced
        lazy from .extras import shout
        from stretto import flow

        @flow
        async def order(text):
            return await priced.run(text), time.time()
    """,
    "extras.py": "from stretto import step\n@step\ndef shout(text): return text.upper()",
    "shop/parts.py": """
        lazy from rates import RATE
        from pydantic import BaseModel
        from stretto import step

        class Quote(BaseModel):
            cents: int

        @step
        def quote(text: str) -> Quote:
            return Quote(cents=len(text) * RATE)
    """,
    "rates.py": "RATE = 2",
    "agents/d.md": "---\nmodel: openai:d\noutput: Quote\n---\nQuote.",
}


async def test_its_steps_and_types_are_the_projects_and_libraries_stay_unloaded(project, client):
    steps = project(FILES).steps
    assert {"quote", "shout", "d"} <= steps.keys()
    assert (await client.run(steps["quote"], "abc")).output.cents == 6
    assert "this" not in sys.modules


def test_a_flow_is_checked_through_them(project):
    steps = project(FILES).steps
    source = FlowSource(steps["order"].plan)
    assert source.steps == [steps["quote"]]
    assert ["reads the clock" in message for _, message in source.hazards] == [True]


def test_a_fault_in_a_lazy_module_is_placed_as_the_project_loads(project, refusal):
    message = refusal(project, FILES | {"rates.py": "\nRATE = 1 / 0"})
    assert message.startswith("rates.py:2: ZeroDivisionError")
