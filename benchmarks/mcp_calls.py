"""How long a coding agent waits for each tool of `warpwright mcp`, through the SDK's client.

python benchmarks/mcp_calls.py [PROBLEM [TARGET]]
"""

import asyncio
import os
import sys
import tempfile
import time
from typing import Any

from mcp import Client, StdioServerParameters


async def main(problem: str = "nvfp4-gemv", target: str = "cpu") -> None:
    with tempfile.TemporaryDirectory() as folder:
        arguments = ["-m", "warpwright", "mcp", problem, "--target", target, "--db", f"{folder}/a.db", "--dir", folder]
        started = time.perf_counter()
        async with Client(
            StdioServerParameters(command=sys.executable, args=arguments, env=dict(os.environ))
        ) as client:
            print(f"{'connect':<28}{time.perf_counter() - started:6.2f} s")

            async def timed(label: str, tool: str, **arguments: Any) -> Any:
                started = time.perf_counter()
                result = await client.call_tool(tool, arguments)
                assert not result.is_error, result.content
                print(f"{label:<28}{time.perf_counter() - started:6.2f} s")
                return result.structured_content

            start = (await timed("brief, on an empty store", "brief"))["start"]
            for number in range(3):
                source = f"{start['files']['kernel.py']}# {number}\n"
                await timed("evaluate", "evaluate", source=source, parent=start["id"])
            await timed("evaluate, already stored", "evaluate", source=source)
            await timed("best", "best")
            await timed("export", "export")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
