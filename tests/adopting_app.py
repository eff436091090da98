"""An application's module, with its own Temporal workflows and its steps side by side."""

from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import PurePath

from pydantic import BaseModel
from temporalio import activity, workflow

from stretto import Agent, RunFailed, compose, pipeline, step


@dataclass
class Post:
    text: str


class Rating(BaseModel):
    score: int


@step
def tidy(post: Post) -> str:
    return post.text.strip()


rate = pipeline("rate").step(tidy).step(Agent("judge", model="openai:judge", output=Rating))


@activity.defn
async def store(text: str) -> str:
    return f"stored: {text}"


async def stored(text):
    limit = timedelta(seconds=10)
    return await workflow.execute_activity(store, text, start_to_close_timeout=limit)


@workflow.defn
class Review:
    @workflow.run
    async def run(self, post: Post) -> str:
        result = await rate.run(post, id=f"{workflow.info().workflow_id}-rating")
        assert isinstance(result.output, Rating)
        tokens = result.usage.input_tokens + result.usage.output_tokens
        return await stored(f"{result.output.score} stars for {tokens} tokens")


@workflow.defn
class Careful:
    @workflow.run
    async def run(self, text: str) -> str:
        try:
            return (await rate.run(Post(text))).text
        except RunFailed as failure:
            return f"{failure.error.kind} at {failure.error.step}"


@workflow.defn
class Plain:
    @workflow.run
    async def run(self, text: str) -> str:
        return await stored(text)


@workflow.defn
class Buggy:
    @workflow.run
    async def run(self, text: str) -> str:
        return text[0]


def reading(path):
    """Steps that differ only in a captured value that is no JSON."""
    return step(name="read")(lambda: path.name)


first, second = reading(PurePath("first")), reading(PurePath("second"))


@workflow.defn
class Twins:
    @workflow.run
    async def run(self, text: str) -> list[str]:
        return [(await twin.run(text)).output for twin in (second, first)]


@dataclass
class Account:
    token: str


def whose(account, text):
    return account.token


@workflow.defn
class Letter:
    @workflow.run
    async def run(self, name: str) -> list[str]:
        self.name, account = name, Account(name)
        ways = [
            lambda text: f"Dear {self.name}",
            lambda text: account.token,
            lambda text, account=account: account.token,
            partial(whose, account),
            self.sign,
            lambda text: text.upper(),
        ]
        return [(await compose("l", way).run(name)).output for way in ways]

    def sign(self, text):
        return self.name


WORKFLOWS = [Letter, Review, Careful, Plain, Buggy, Twins]
