"""What the demo's agents say when there is no model. They only count; they can't judge."""

import re

from stretto.testing import Models, Say


def script(models: Models, post: str) -> None:
    sentences = re.split(r"(?<=[.!?])\s+|\n\n", post)
    longest = max(len(sentence.split()) for sentence in sentences)
    figures = len(re.findall(r"\d[\d.,]*", post))
    headings = len(re.findall(r"^#+ ", post, re.MULTILINE))
    reviews = {
        "tone-reviewer": f"Tone: words in the longest sentence: {longest}.",
        "technical-reviewer": f"Accuracy: figures to check against a source: {figures}.",
        "seo-reviewer": f"Search: words: {len(post.split())}; headings: {headings}.",
    }
    summary = "\n".join(f"- {review}" for review in reviews.values())
    replies = {
        **reviews,
        "review-synthesizer": summary,
        "final-editor": f"{post.rstrip()}\n\n---\n"
        f"The scripted editor changed nothing. The scripted reviewers counted:\n{summary}",
    }
    for place, (agent, text) in enumerate(replies.items()):
        # Slow enough to watch the reviewers overlap.
        reply = Say(text, chunks=8, chunk_delay=0.04 + 0.02 * (place % 3))
        models.on("*", reply, instructions=f"You are the {agent.replace('-', ' ')}")
