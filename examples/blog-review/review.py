"""Three reviewers read a post at once, and an editor applies their notes.

    python review.py post.md

If it fails, run it again: the reviews that finished are not paid for twice.
"""

import asyncio
import hashlib
import sys
from pathlib import Path

from pydantic import BaseModel, Field

from stretto import Agent, RunFailed, pipeline, step


class Review(BaseModel):
    score: int = Field(ge=1, le=5)
    notes: list[str]


def reviewer(topic: str) -> Agent[Review]:
    instructions = f"Review this post's {topic}, and nothing else. Give at most three notes."
    return Agent(topic, model="openai:gpt-6.1-terra", instructions=instructions, output=Review)


@step
def worst_first(reviews: list[Review]) -> str:
    ranked = sorted(reviews, key=lambda review: review.score)
    return "\n".join(f"- {note}" for review in ranked for note in review.notes)


editor = Agent(
    "editor",
    model="anthropic:claude-sonnet-5-6",
    instructions="Edit the post as the notes ask. Answer with the post alone.",
)

review = (
    pipeline("blog-review", input=str)
    .parallel([reviewer("tone"), reviewer("accuracy"), reviewer("clarity")], accumulate=worst_first)
    .step(editor, prompt="Post:\n{initial}\n\nNotes:\n{previous}")
)


async def main(path: str = "post.md") -> None:
    post = Path(path).read_text(encoding="utf-8")
    try:
        result = await review.run(post, id=f"post-{hashlib.sha256(post.encode()).hexdigest()[:12]}")
    except RunFailed as failure:
        sys.exit(str(failure))
    print(result.text)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
