"""Values whose keys, prompts, tool names or schemas were written otherwise in format 1."""

import math
from datetime import date

from pydantic import BaseModel, Field

from stretto import Agent, File, Input, compose, failover, flow, step


class Person(BaseModel):
    first_name: str = Field(alias="firstName")
    born: date = date(2000, 1, 1)


@step
def as_dict(person: Person) -> Person:
    return {"firstName": person.first_name}


@flow
async def flow_as_dict(text: str) -> Person:
    return {"firstName": text}


@step(name="погода")
def weather(city: str, days: int = Field(default=5, ge=1)) -> dict:
    return {"mean": math.nan, "days": days}


@step
def report(row: dict) -> File:
    return File.from_text("r.txt", row["k"])


finder = Agent("finder", model="openai:finder", output=Person)
forecaster = Agent("forecaster", model="openai:forecaster", tools=[weather])
reader, blank, last = (Agent(name, model=f"openai:{name}") for name in ("reader", "blank", "last"))


@flow
async def values(text: str) -> str:
    await compose("typed", finder, as_dict, reader).run(text)
    await compose("nested", flow_as_dict, reader).run(text)
    await forecaster.run(text)
    await reader.map().run([Input("one", data=1), Input("two")])
    await compose("folders", report.map(key="k"), reader).run([{"k": "a/b"}, {"k": "c"}])
    await reader.run((await report.run({"k": "d"})).output)
    await compose("contest", failover("either", [blank, reader]), reader).run(text)
    return (await last.run(text)).output
