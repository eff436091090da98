"""A small model sorts each ticket. Where it is unsure, a large one decides, at either vendor.

    stretto run triage --each tickets.csv --key id --out triaged.jsonl --budget 0.25

If the budget runs out, `stretto resume ID --budget 1` does the rows that are left.
"""

from typing import Literal

from pydantic import BaseModel, Field

from stretto import Agent, Stage, cascade, failover


class Triage(BaseModel):
    team: Literal["billing", "engineering", "accounts", "product"]
    urgent: bool
    confidence: float = Field(ge=0, le=1)


small = Agent(
    "small",
    model="openai:gpt-6-luna",
    instructions="Choose the team for this support ticket, and say how sure you are.",
    output=Triage,
)
large = failover(
    "large",
    [
        small.using(name="sonnet", model="anthropic:claude-sonnet-5-6"),
        small.using(name="gpt", model="openai:gpt-6.2-sol"),
    ],
)
triage = cascade("triage", [Stage(small, accept=lambda r: r.output.confidence >= 0.8), large])
