"""Puts a server on loopback further away: `relay.py HOST:PORT SECONDS` slows each round trip."""

import asyncio
import contextlib
import json
import sys
import time


async def carry(source: asyncio.StreamReader, sink: asyncio.StreamWriter, delay: float) -> None:
    """Reading goes on while earlier bytes wait, so the delay limits no bandwidth."""
    waiting: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue()

    async def deliver() -> None:
        while (piece := await waiting.get())[1]:
            await asyncio.sleep(piece[0] - time.monotonic())
            sink.write(piece[1])
        sink.close()

    delivering = asyncio.create_task(deliver())
    with contextlib.suppress(ConnectionError):
        while data := await source.read(2**16):
            waiting.put_nowait((time.monotonic() + delay, data))
    waiting.put_nowait((0, b""))
    await delivering


async def main() -> None:
    (host, port), delay = sys.argv[1].split(":"), float(sys.argv[2]) / 2

    async def relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        far_reader, far_writer = await asyncio.open_connection(host, int(port))
        with contextlib.suppress(asyncio.CancelledError):  # the benchmark has ended
            await asyncio.gather(carry(reader, far_writer, delay), carry(far_reader, writer, delay))

    server = await asyncio.start_server(relay, "127.0.0.1", 0)
    print(json.dumps({"address": f"127.0.0.1:{server.sockets[0].getsockname()[1]}"}), flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(main())
