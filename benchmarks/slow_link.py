"""slow_link.py PORT DELAY: a proxy to a port on loopback that holds each request back.

It prints its own port. For each line of its input, it prints the requests and the bytes of replies
so far.
"""

import asyncio
import sys

upstream, delay = int(sys.argv[1]), float(sys.argv[2])
counts = {"requests": 0, "bytes": 0}


class Far(asyncio.Protocol):
    def __init__(self, near: asyncio.Transport) -> None:
        self._near = near

    def data_received(self, data: bytes) -> None:
        counts["bytes"] += len(data)
        self._near.write(data)

    def connection_lost(self, error: Exception | None) -> None:
        self._near.close()


async def forward(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    loop = asyncio.get_running_loop()
    far, _ = await loop.create_connection(lambda: Far(writer.transport), "127.0.0.1", upstream)
    try:
        while data := await reader.read(2**16):
            counts["requests"] += data.startswith((b"GET ", b"HEAD "))
            loop.call_later(delay, far.write, data)
    except ConnectionError:
        pass
    loop.call_later(delay, far.close)


async def main() -> None:
    server = await asyncio.start_server(forward, "127.0.0.1", 0, backlog=1024)
    print(server.sockets[0].getsockname()[1], flush=True)
    while await asyncio.to_thread(sys.stdin.readline):
        print(*counts.values(), flush=True)


asyncio.run(main())
