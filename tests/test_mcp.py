"""The server as a coding agent meets it: the SDK's own client, a real process, and the real evaluator on the CPU."""

import asyncio
import os
import sys

import psutil
from mcp import Client, StdioServerParameters

from warpwright import api

PROBLEM = """
import torch

SHAPES = [{"n": 4096}]
print("a problem's file may print")

def inputs(device, n):
    return (torch.randn(n, device=device),)

def reference(data):
    return data[0] * 2
"""
SLOW = """import time
import warpkit

KNOBS = {"PAUSE": [0.02, 0.0]}
TUNED = {}

def custom_kernel(data):
    time.sleep(warpkit.choose(KNOBS, TUNED, (len(data[0]),))["PAUSE"])
    return data[0] + data[0]
"""


def evaluators():
    """The processes that this test's server has started."""
    [server] = [
        child for child in psutil.Process().children() if child.status() != "zombie" and "mcp" in child.cmdline()
    ]
    return set(server.children())


def test_the_sdks_client_goes_from_the_brief_to_an_export(tmp_path):
    (work := tmp_path / "my work").mkdir()
    (work / "double.py").write_text(PROBLEM)
    (work / "wrong.py").write_text("def custom_kernel(data):\n    print('mine')\n    return data[0] * 3\n")
    arguments = [
        "-m",
        "warpwright",
        "mcp",
        "my work/double.py",
        "--target",
        "cpu",
        "--dir",
        "my work",
        "--db",
        "agent.db",
    ]
    server = StdioServerParameters(command=sys.executable, args=arguments, cwd=tmp_path, env=dict(os.environ))

    async def session():
        async with Client(server, read_timeout_seconds=300) as client:

            async def call(tool, **arguments):
                result = await client.call_tool(tool, arguments)
                assert not result.is_error, result.content
                return result.structured_content

            async def refused(tool, **arguments):
                result = await client.call_tool(tool, arguments)
                assert result.is_error
                return result.content[0].text

            names = {tool.name for tool in (await client.list_tools()).tools}
            assert names == {"brief", "evaluate", "tune", "best", "show", "lineage", "export"}
            brief = await call("brief")
            assert ("n=4096" in brief["text"], "Your reply" in brief["text"], brief["start"]) == (True, False, None)
            warm = evaluators()

            first = await call("evaluate", source="\ufeff" + SLOW.replace("\n", "\r\n"), idea="add it to itself")
            assert (first["status"], first["best"]) == ("ok", True)
            wrong = await call("evaluate", problem="double", path="wrong.py", parent=first["id"][:6])
            assert (wrong["status"], wrong["parents"], "mine" in wrong["output"]) == ("wrong", [first["id"]], True)
            assert (await call("show", id=first["id"]))["files"] == {"kernel.py": SLOW}

            tuned = await call("tune", id=first["id"])
            assert (await call("best"))["id"] == (await call("brief"))["start"]["id"] == tuned["id"]
            steps = (await call("lineage", id=tuned["id"]))["steps"]
            assert [step["origin"] for step in steps] == ["user", "tuned"]
            assert steps[0]["idea"] == "add it to itself"
            assert evaluators() == warm != set()

            export = await call("export", format="gpumode", path="submission.py")
            assert (export["id"], export["verdict"]["status"]) == (tuned["id"], "ok")
            assert "custom_kernel" in (work / "submission.py").read_text()

            assert "exists" in await refused("export", path="submission.py")
            assert "outside" in await refused("export", path="../elsewhere.py")
            assert "outside" in await refused("evaluate", path="../agent.db")
            assert "part of a problem" in await refused("export", path="double.py", force=True)
            assert "one of my work/double.py" in await refused("brief", problem="my work/wrong.py")
            assert "not a path" in await refused("evaluate", source="", path="a\0.py")
            assert "either" in await refused("evaluate")
            assert "too large" in await refused("evaluate", source="#" * 1_000_001)
            assert "no candidate's ID" in await refused("evaluate", source=SLOW, parent="nobody")
            assert "its status is wrong" in await refused("tune", id=wrong["id"])

            for process in warm:
                process.kill()
            assert "stopped" in await refused("evaluate", source=SLOW + "# again")
            hang = asyncio.create_task(client.call_tool("evaluate", {"source": "import time\ntime.sleep(1000)"}))
            while len(api.candidates(str(work / "double.py"), db=tmp_path / "agent.db")) < 5:
                assert not hang.done(), hang.result()
                await asyncio.sleep(0.1)
            hang.cancel()
            restarted = evaluators()
            assert restarted and not restarted & warm
        return restarted  # the client has left in the middle of an evaluation

    alive = psutil.wait_procs(asyncio.run(session()), timeout=60)[1]
    assert [process for process in alive if process.status() != "zombie"] == []
