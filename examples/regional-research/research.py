"""A researcher writes a report for each region, and a synthesiser reads them all.

    python research.py "heat pumps"

The files go to `reports/`. The researcher has only its model's memory: give it `tools=` to search.
"""

import asyncio
import sys

from stretto import Agent, File, Input, flow

REGIONS = ["EU", "US", "Japan"]

researcher = Agent(
    "researcher",
    model="openai:gpt-6.1-terra",
    instructions="Describe this market in report.md. Say what you are unsure of.",
    outputs=["report.md"],
)
synthesiser = Agent(
    "synthesiser",
    model="anthropic:claude-sonnet-5-6",
    instructions="Compare the regional reports in summary.md.",
    outputs=["summary.md"],
)


@flow
async def regional(topic: str) -> list[File]:
    found = await asyncio.gather(*(researcher.run(f"{topic} in {region}") for region in REGIONS))
    # Every report has the same name, so each goes into its region's folder.
    reports = [
        result.files[0].at(f"{region}/report.md")
        for region, result in zip(REGIONS, found, strict=True)
    ]
    summary = await synthesiser.run(Input(topic, files=reports))
    return [*reports, *summary.files]


async def main(topic: str = "heat pumps") -> None:
    for file in (await regional.run(topic)).output:
        print(file.save("reports"))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
