"""The `stretto_sandbox` fixture. Every pytest run loads this file, so it imports little."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from stretto.testing import Sandbox

_SANDBOX: pytest.StashKey[Sandbox] = pytest.StashKey()
_REPORTED: pytest.StashKey[bool] = pytest.StashKey()


@pytest.fixture
def stretto_sandbox(request: pytest.FixtureRequest) -> Iterator[Sandbox]:
    """Scripted models and a temporary Temporal server, for each run that the test starts."""
    from stretto.testing import Sandbox

    stash = request.node.stash
    sandbox = stash[_SANDBOX] = Sandbox().__enter__()
    yield sandbox
    try:
        sandbox.__exit__(None, None, None)
    except Exception:
        if _REPORTED not in stash:
            raise


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None]:
    """Makes an unscripted call the test's own failure, rather than an error in its teardown."""
    __tracebackhide__ = True
    if _SANDBOX not in item.stash:
        return (yield)
    try:
        yield
        item.stash[_SANDBOX].check()
    except Exception:
        item.stash[_REPORTED] = True
        raise
    return None
