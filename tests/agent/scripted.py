"""A scripted model server on loopback, and an evaluator that reads its timings from the source."""

import json
import sys
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from warpwright.records import Brief, Duel, Hardware, Setup, ShapeResult, Source, Trial, Verdict, Yardstick, aggregate

SHAPES = [{"n": 1}, {"n": 2}]
CPU = Hardware(kind="cpu", name="Test CPU", arch="x86_64", cores=8, features=["avx2"])
HOPPER = Hardware(kind="cuda", name="Test GPU", arch="sm_90", cores=132, shared_bytes=232448, l2_bytes=50 << 20)


def kernel(time_us, head=""):
    """A source whose time on shape `n`, with knob values `k`, is the expression `time_us`."""
    return f"{head}\ndef time_us(n, k):\n    return {time_us}\n\n\ndef custom_kernel(data):\n    pass\n".lstrip()


def source(time_us, head=""):
    return Source(files={"kernel.py": kernel(time_us, head)})


def rewrite(time_us, head="", idea="another way"):
    return f"IDEA: {idea}\n```python\n{kernel(time_us, head)}```\n"


class ScriptedEvaluator:
    devices = 1

    def __init__(self, seconds=0.0, hardware=CPU, name="toy", venue=None, log=None):
        brief = Brief(
            name=name, version="1", description="Add one.", tests=[], benchmarks=SHAPES, baseline="torch", venue=venue
        )
        self.setup = Setup(brief=brief, hardware=hardware, data="full", timer="scripted", libraries={})
        self.seconds, self.log = seconds, log
        self.device_seconds, self.opened = 0.0, 0
        self.evaluated, self.swept = [], []
        self._device = threading.Lock()

    def open(self, problem, target, data):
        self.opened += 1
        return self

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        pass

    def may_run(self, source):
        return True

    def yardsticks(self):
        return [Yardstick(shape=shape, bytes=1000, flops=100, baseline_us=200, floor_us=1) for shape in SHAPES]

    def _times(self, source, trial):
        files = {name: text for name, text in source.files.items() if name.startswith("part_")} or source.files
        rows = []
        for text in files.values():
            if "def time_us" not in text:  # a shipped kernel
                return [100.0, 100.0] if text.startswith('"""Plain') else [50.0, 50.0]
            names = {}
            exec(text, names)
            default = {name: values[0] for name, values in names.get("KNOBS", {}).items()}
            tuned = names.get("TUNED", {})
            rows.append([names["time_us"](n, default | tuned.get((n,), {}) | trial) for n in (1, 2)])
        return [min(column) for column in zip(*rows, strict=True)]

    def _verdict(self, source):
        try:
            times = self._times(source, {})
        except Exception as error:
            return Verdict(status="runtime_error", message=f"{type(error).__name__}: {error}")
        shapes = [
            ShapeResult(**floor.model_dump(), time_us=time_us, spread_us=0, launch_us=0, calls=1)
            for floor, time_us in zip(self.yardsticks(), times, strict=True)
        ]
        return Verdict(status="ok", score_us=aggregate(times, "geom"), shapes=shapes)

    def evaluate(self, source, best=None):
        self.evaluated.append(source)
        if self.log:
            with open(self.log, "a") as log:
                print(source.hash, file=log)
        with self._device:
            time.sleep(self.seconds)
            self.device_seconds += self.seconds
        return self._verdict(source)

    def duel(self, challenger, best):
        verdict, best_us = self._verdict(challenger), best and self._verdict(best).score_us
        return Duel(verdict=verdict, won=best is None or verdict.score_us < best_us, best_us=best_us)

    def sweep(self, source, configurations):
        self.swept.append(list(configurations))
        trials = []
        for knobs in configurations:
            try:
                times = self._times(source, knobs)
            except Exception:
                times = [None, None]
            trials.append(Trial(knobs=knobs, times_us=times, keys=["(1,)", "(2,)"]))
        return trials


@dataclass
class Raw:
    """An answer other than a plain completion. With no status, the connection is dropped."""

    status: int | None
    body: object = None
    headers: dict = field(default_factory=dict)
    delay: float = 0.0


def chat(content, finish="stop", usage=(100, 50), **message):
    body = {"choices": [{"message": {"role": "assistant", "content": content, **message}, "finish_reason": finish}]}
    return Raw(200, body | ({"usage": {"prompt_tokens": usage[0], "completion_tokens": usage[1]}} if usage else {}))


def refusal(status, message, headers=None, **fields):
    return Raw(status, {"error": {"message": message, **fields}}, headers or {})


class Server(ThreadingHTTPServer):
    """`script` is a list of answers, whose last repeats, or a function of the request and its number."""

    request_queue_size = 256

    def __init__(self, script, port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        self.script = script if callable(script) else lambda request, number: script[min(number, len(script) - 1)]
        self.requests, self.keys = [], []
        self.lock, self.closing = threading.Lock(), threading.Event()
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    @property
    def prompts(self):
        return [request.get("input") or request["messages"][0]["content"] for request in self.requests]

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError | json.JSONDecodeError):  # a client that was killed
            super().handle_error(request, client_address)

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, request = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            number = len(server.requests)
            server.requests.append(request)
            server.keys.append(self.headers["Authorization"])
        answer = server.script(request, number)
        answer = answer if isinstance(answer, Raw) else chat(answer)
        if server.closing.wait(answer.delay) or answer.status is None:
            return
        body = (answer.body if isinstance(answer.body, str) else json.dumps(answer.body)).encode()
        self.send_response(answer.status)
        for name, value in {"Content-Type": "application/json", "Content-Length": len(body), **answer.headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass
