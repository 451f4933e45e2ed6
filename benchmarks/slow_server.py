"""Serves a folder on loopback, and answers each request after 30 ms, as a bucket does.

It prints its port. `GET /count` gives the requests and the bytes since that was last asked.
"""

from __future__ import annotations

import asyncio
import contextlib
import re
import sys
from pathlib import Path

DELAY = 0.03


async def main(folder: Path) -> None:
    """Serve until the process is ended."""
    counts = [0, 0]

    def answer(request: str) -> tuple[str, bytes]:
        method, target, _ = request.split(" ", 2)
        if target == "/count":
            body, counts[:] = b"%d %d" % tuple(counts), [0, 0]
            return f"200 OK\r\nContent-Length: {len(body)}", body
        counts[0] += 1
        if ".." in target or not (path := folder / target.lstrip("/")).is_file():
            return "404 Not Found\r\nContent-Length: 0", b""
        start, status = 0, "200 OK"
        stop = size = path.stat().st_size
        if wanted := re.search(r"range: bytes=(\d*)-(\d*)", request.lower()):
            first, last = wanted.groups()
            start = int(first) if first else max(0, size - int(last))
            stop = min(size, int(last) + 1) if first and last else size
            status = f"206 Partial Content\r\nContent-Range: bytes {start}-{stop - 1}/{size}"
        with path.open("rb", buffering=0) as file:
            file.seek(start)
            body = file.read(stop - start) if method == "GET" else b""
        counts[1] += len(body)
        head = f'ETag: "{size}"\r\nAccept-Ranges: bytes\r\nContent-Length: {stop - start}'
        return f"{status}\r\n{head}", body

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(EOFError, ConnectionError):
            while request := await reader.readuntil(b"\r\n\r\n"):
                await asyncio.sleep(DELAY)
                head, body = answer(request.decode())
                writer.write(f"HTTP/1.1 {head}\r\n\r\n".encode() + body)
                await writer.drain()

    server = await asyncio.start_server(serve, "127.0.0.1", 0, backlog=512)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1])))
