"""The ids of runs."""

import uuid

from stretto.core.data.errors import UsageError

MAX_ID_LENGTH = 200


def new_id(step: str) -> str:
    return f"{step[:100]}-{uuid.uuid4().hex[:10]}"


def checked_id(id: str) -> str:
    if not 0 < len(id) <= MAX_ID_LENGTH or not id.isprintable():
        raise UsageError(
            f"{id[:50]!r} is not an id. Use 1 to {MAX_ID_LENGTH} printable characters."
        )
    return id


def chosen_id(id: str | None, stem: str) -> str:
    return new_id(stem) if id is None else checked_id(id)


def id_taken(id: str) -> UsageError:
    return UsageError(f'run "{id}" exists, with another step or input. Choose a new id.')
