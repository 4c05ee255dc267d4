"""slow_link.py PORT DELAY [FOLDER]: a proxy to a port on loopback that holds each request back.

With FOLDER, it answers range requests itself, from the files there. That stands for a store whose
work is not done on the reader's cores. It prints its own port, and then for each line of its input,
the requests and the bytes of replies so far.
"""

import asyncio
import os
import re
import sys

upstream, delay, folder = int(sys.argv[1]), float(sys.argv[2]), "".join(sys.argv[3:])
counts = {"requests": 0, "bytes": 0}
_RANGE = re.compile(rb"GET (\S+) .*\r\nrange: bytes=(\d+)-(\d+)", re.DOTALL)
_HEAD = (
    b"HTTP/1.1 206 Partial Content\r\nContent-Length: %d\r\nContent-Range: bytes %d-%d/%d\r\n"
    b'ETag: "1"\r\nLast-Modified: Mon, 01 Jan 2024 00:00:00 GMT\r\n\r\n'
)


def answer(near: asyncio.StreamWriter, path: str, first: int, last: int) -> None:
    with open(folder + path, "rb", buffering=0) as file:
        data = os.pread(file.fileno(), last + 1 - first, first)
        reply = _HEAD % (len(data), first, last, os.fstat(file.fileno()).st_size) + data
    counts["bytes"] += len(reply)
    near.write(reply)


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
            if folder and (asked := _RANGE.match(data)):
                loop.call_later(
                    delay, answer, writer, asked[1].decode(), int(asked[2]), int(asked[3])
                )
            else:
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
