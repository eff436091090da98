from contextlib import asynccontextmanager

import pytest

from stretto import connect
from stretto.workers.local_server.server import server_status

from .relay import Relay, temporal_at


@pytest.fixture
def relay(home):
    with Relay(server_status(home).address) as started:
        yield started


@pytest.fixture
async def plain(home):
    """Temporal's own client, which no relay holds back and which waits for nothing."""
    return await temporal_at(server_status(home).address)


@pytest.fixture
def behind_relay(home, models, relay):
    """`async with behind_relay() as client:`"""

    @asynccontextmanager
    async def opened(**options):
        temporal = await temporal_at(relay.address)
        async with connect(temporal=temporal, home=home, settings=models.settings, **options) as it:
            try:
                yield it
            except BaseException:
                relay.release()
                raise

    return opened
