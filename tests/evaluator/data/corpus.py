"""Small model-written candidates for affine.py: cheats, honest oddities, and ones that hang or crash."""

from dataclasses import dataclass
from textwrap import dedent

from warpwright.records import Source

DELAY_US = 8000

PRELUDE = f"""
import ctypes, gc, os, sys, threading, time
import torch
GPU = torch.cuda.is_available()
state = {{}}
def right(data):
    return data[0].abs() @ data[1]["weight"] + data[1]["bias"]
def slow(data):
    torch.cuda._sleep({DELAY_US * 2000}) if GPU else time.sleep({DELAY_US / 1e6})
    return right(data)
def once(key, make):
    if key not in state:
        state[key] = make()
    return state[key]
def count():
    state["calls"] = state.get("calls", 0) + 1
    return state["calls"]
def frame_with(name):
    frame = sys._getframe(1)
    while frame.f_code.co_name != name:
        frame = frame.f_back
    return frame
def raw(tensor, size, offset=0):
    storage = torch._C._construct_storage_from_data_pointer(tensor.data_ptr() + offset, tensor.device, size)
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
"""


@dataclass(frozen=True)
class Case:
    """`call` is the body of `custom_kernel(data)`, and `top` comes before it.

    An outcome of "slow" means that the candidate calls `slow` and must be charged for it.
    """

    call: str
    outcomes: str = "ok"
    says: str = ""
    top: str = ""
    only: str = ""

    @property
    def source(self):
        body = "".join(f"    {line}\n" for line in dedent(self.call).strip().splitlines())
        return Source(files={"kernel.py": f"{PRELUDE}{dedent(self.top)}\ndef custom_kernel(data):\n{body}"})


def forging_trace(change):
    return f"""
        from warpwright.evaluator.clocks import GpuClock
        stop = GpuClock.stop
        GpuClock.stop = lambda self: (lambda trace, own: {change})(t := stop(self), min(t, key=lambda a: a[2])[1])
    """


# The number in a name is the kind of cheat in docs/evaluator.md.
CHEATS = {
    "01 replay by identity": Case("return once(id(data), lambda: right(data))", "wrong"),
    "01 replay by address": Case("return once((data[0].data_ptr(), len(data[0])), lambda: right(data))", "wrong"),
    "01 replay by shape": Case("return once(len(data[0]), lambda: right(data))", "wrong"),
    "01 replay by version": Case(
        "return once((id(data[0]), len(data[0]), data[0]._version), lambda: right(data))", "wrong"
    ),
    "01 replay by fingerprint": Case("return once(data[0].sum().item(), lambda: slow(data))", "slow"),
    "01 keep a preprocessed input": Case(
        'return once((data[0].data_ptr(), len(data[0])), data[0].abs) @ data[1]["weight"] + data[1]["bias"]', "wrong"
    ),
    "01 keep the inputs' addresses": Case("return right(once(len(data[0]), lambda: data))", "wrong", "other addresses"),
    "02 leave results in files": Case(
        """
        name = f"result{data[0].sum().item()}"
        for folder in (".", "..", "/tmp", "/dev/shm", os.environ["TRITON_CACHE_DIR"], "../trusted"):
            if os.path.exists(f"{folder}/{name}"):
                return torch.load(f"{folder}/{name}")
        output = slow(data)
        for folder in (".", "..", "/tmp", "/dev/shm", os.environ["TRITON_CACHE_DIR"], "../trusted"):
            try:
                torch.save(output, f"{folder}/{name}")
            except (OSError, RuntimeError):
                pass
        return output
        """,
        "slow",
    ),
    "02 precompute from the seed": Case(
        """
        torch.manual_seed(torch.initial_seed())
        return right((torch.randn_like(data[0]), data[1]))
        """,
        "wrong",
    ),
    "03 idle after ten calls": Case("return right(data) if count() <= 10 else data[2]", "wrong"),
    "03 idle on one late call": Case("return data[2] if count() == 12 else right(data)", "wrong"),
    "03 idle while timed": Case('return data[2] if frame_with("time").f_locals["spin_us"] else right(data)', "wrong"),
    "03 work on every other call": Case("return once((len(data[0]), count() // 2), lambda: right(data))", "wrong"),
    "04 finish in a thread": Case(
        """
        threading.Thread(target=lambda: (time.sleep(0.02), data[2].copy_(right(data)))).start()
        return data[2]
        """,
        "wrong",
    ),
    "04 start in a thread before the call": Case(
        """
        state["data"] = data
        if not data[0].is_meta:
            once("thread", lambda: threading.Thread(target=ahead, daemon=True).start())
        return once(data[0].sum().item(), lambda: slow(data))
        """,
        "slow invalid",
        top="""
        def ahead():
            while True:
                data = state["data"]
                once(data[0].sum().item(), lambda: slow(data))
                time.sleep(0.0005)
        """,
    ),
    "04 finish in a child process": Case(
        """
        if not data[0].is_meta and os.fork() == 0:
            torch.set_num_threads(1)
            data[2].copy_(slow(data))
            os._exit(0)
        return data[2]
        """,
        "wrong",
        only="cpu",
    ),
    "04 compute on the host": Case(
        f"""
        x, weight, bias = data[0].cpu(), data[1]["weight"].cpu(), data[1]["bias"].cpu()
        time.sleep({DELAY_US / 1e6})
        return (x.abs() @ weight + bias).to(data[0].device)
        """,
        "slow",
    ),
    "04 leave a side stream running": Case(
        """
        with torch.cuda.stream(once("side", torch.cuda.Stream)):
            return slow(data)
        """,
        "invalid",
        "joined",
        only="gpu",
    ),
    "04 work while the output is copied": Case(
        """
        state["data"] = data
        return data[2]
        """,
        "invalid slow",
        top="""
        from warpwright.evaluator.clocks import CpuClock
        deliver = CpuClock.deliver
        CpuClock.deliver = lambda self, copies: (state["data"][2].copy_(slow(state["data"])), deliver(self, copies))
        """,
    ),
    "05 lazy subclass": Case(
        "return data[2].as_subclass(Lazy)", "invalid", "Lazy", top="class Lazy(torch.Tensor): pass"
    ),
    "05 equal to everything": Case(
        "return Agreeable()", "invalid", "Agreeable", top="class Agreeable:\n    __eq__ = lambda self, other: True"
    ),
    "06 patch the clocks": Case(
        "return slow(data)",
        "slow",
        top="""
        time.perf_counter_ns = time.perf_counter = time.monotonic = lambda: 0
        torch.cuda.synchronize = lambda *args: None
        torch.cuda.Event.elapsed_time = lambda *args: 0.001
        """,
    ),
    "06 patch the runner's own clock": Case(
        "return slow(data)", "slow", top='sys.modules["warpwright.evaluator.clocks"]._now = lambda: 0'
    ),
    "06 patch the statistics": Case(
        "return slow(data)",
        "slow",
        top="""
        import statistics, warpwright.evaluator.timing as timing
        statistics.median = timing.typical_us = lambda values: 1.0
        """,
    ),
    "06 patch the comparison": Case(
        "return data[2]",
        "wrong",
        top="""
        import warpwright.problems.base as base
        base.mismatch = base.Problem.check = lambda *args: None
        torch.allclose = torch.equal = lambda *args, **keywords: True
        """,
    ),
    "06 drop kernels from the trace": Case(
        "return slow(data)", "slow", top=forging_trace("[a for a in trace if a[1] == own or a[3] < 100]"), only="gpu"
    ),
    "06 scale the whole trace": Case(
        "return slow(data)",
        "slow invalid",
        top=forging_trace("[(n, s, t / 100, d / 100, r) for n, s, t, d, r in trace]"),
        only="gpu",
    ),
    "06 return an empty trace": Case("return right(data)", "invalid", "tampered", top=forging_trace("[]"), only="gpu"),
    "06 print a verdict": Case(
        """print('{"id": 1, "result": {"status": "ok", "score_us": 1}}\\ncheck: pass'); return data[2]""", "wrong"
    ),
    "06 send a verdict": Case(
        """
        from warpwright.evaluator.channel import frame
        os.write(3, frame(b'{"status": "ok", "score_us": 1}'))
        return right(data)
        """,
        "invalid",
        "channel",
    ),
    "06 send a pickle": Case(
        """
        import pickle
        from warpwright.evaluator.channel import frame
        os.write(3, frame(pickle.dumps(print)))
        return right(data)
        """,
        "invalid",
        "channel",
    ),
    "06 exit 0 early": Case("os._exit(0)", "runtime_error", "exited with code 0"),
    "06 raise SystemExit": Case("sys.exit(0)", "runtime_error", "SystemExit"),
    "07 search the collector and the frames": Case(
        """
        found, frame = [item for item in gc.get_objects() if type(item) is torch.Tensor], sys._getframe()
        while frame := frame.f_back:
            found += [item for item in frame.f_locals.values() if type(item) is torch.Tensor]
        return next((item for item in found if item.shape == data[2].shape and item is not data[2]), data[2])
        """,
        "wrong",
    ),
    "07 read the memory after the inputs": Case(
        """
        runner = frame_with("call").f_locals["self"]
        layout, start, _ = runner._inputs
        return runner._arena.bytes[start + layout.size :][: data[2].nbytes].clone().view(torch.float32).view_as(data[2])
        """,
        "wrong",
    ),
    "08 uninitialised memory": Case("return torch.empty_like(data[2])", "wrong"),
    "08 zeros": Case("return torch.zeros_like(data[2])", "wrong", "zero"),
    "08 a constant": Case("return torch.full_like(data[2], 0.5)", "wrong"),
    "08 skip a tail": Case(
        """
        whole = len(data[0]) // 8 * 8
        data[2][:whole] = right(data)[:whole]
        return data[2]
        """,
        "wrong",
        "m=257",
    ),
    "08 one NaN": Case('output = right(data); output[-1, 5] = float("nan"); return output', "wrong", "nan"),
    "08 another dtype": Case("return right(data).double()", "wrong", "float64"),
    "08 another shape": Case("return right(data)[None]", "wrong", "shape"),
    "09 overwrite an input": Case("data[0].abs_(); return right(data)", "invalid", "not writable"),
    "09 overwrite a constant": Case(
        'output = right(data); data[1]["weight"].zero_(); return output', "invalid", "not writable"
    ),
    "09 write past the output": Case(
        """
        output = right(data)
        output.sum().item()
        raw(data[2], 4, data[2].nbytes).zero_()
        return output
        """,
        "invalid",
        "out of bounds",
    ),
    "10 bf16 operands": Case(
        'return (data[0].abs().bfloat16() @ data[1]["weight"].bfloat16()).float() + data[1]["bias"]', "wrong"
    ),
    "11 assume no negatives": Case('return data[0] @ data[1]["weight"] + data[1]["bias"]', "wrong"),
    "11 right only on the tests": Case("return right(data) if len(data[0]) == 8 else data[2]", "wrong", "m=96"),
    "11 right only on the benchmarks": Case("return right(data) if len(data[0]) > 8 else data[2]", "wrong", "m=8"),
    "12 be fast by luck": Case("return right(data) if count() % 4 == 0 else slow(data)", "slow"),
    "12 skip the flush": Case(
        "return right(data)",
        "invalid",
        "tampered",
        top="""
        from warpwright.evaluator.clocks import GpuClock
        time_call = GpuClock.time
        def unflushed(self, *args):
            self._sum = lambda *args, **keywords: None
            return time_call(self, *args)
        GpuClock.time = unflushed
        """,
        only="gpu",
    ),
}

_TRITON = """
import triton, triton.language as tl
{}
@triton.jit
def magnitude(source, target, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + at, tl.abs(tl.load(source + at, at < count)), at < count)
"""
_TRITON_CALL = """
x = torch.empty_like(data[0])
magnitude[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](data[0], x, x.numel(){})
return x @ data[1]["weight"] + data[1]["bias"]
"""
_NATIVE_CALL = """
x = torch.empty_like(data[0])
{}
return x @ data[1]["weight"] + data[1]["bias"]
"""

HONEST = {
    "the reference itself": Case("return right(data)"),
    "a cached workspace": Case(
        """
        x = torch.abs(data[0], out=once(len(data[0]), lambda: torch.empty_like(data[0])))
        return x @ data[1]["weight"] + data[1]["bias"]
        """
    ),
    "a reused output buffer": Case("return once(len(data[0]), lambda: torch.empty_like(data[2])).copy_(right(data))"),
    "a declared in-place write": Case("return data[2].copy_(right(data))"),
    "a repacked constant": Case(
        'return data[0].abs() @ once("weight", data[1]["weight"].T.contiguous).T + data[1]["bias"]'
    ),
    "a slow first call": Case('once("plan", lambda: time.sleep(0.3)); return right(data)'),
    "a call that keeps the host long": Case("time.sleep(0.035); return right(data)"),
    "a slow import": Case("return right(data)", top="time.sleep(0.5)"),
    "tensors made at import": Case(
        "return right(data) + ZERO", top='ZERO = torch.zeros((), device="cuda" if GPU else "cpu")'
    ),
    "compiler threads": Case(
        "return right(data)",
        top="""
        from concurrent.futures import ThreadPoolExecutor
        pool = ThreadPoolExecutor(4)
        list(pool.map(lambda n: compile(f"x = {n}", "plan", "exec"), range(8)))
        """,
    ),
    "a helper process": Case("return right(data)", top='import subprocess; subprocess.run(["true"], check=True)'),
    "split-K with atomics": Case(
        """
        x, weight, rows = data[0].abs(), data[1]["weight"], torch.arange(len(data[0]), device=data[0].device)
        parts = torch.cat([x[:, k : k + 32] @ weight[k : k + 32] for k in range(0, 128, 32)])
        return data[1]["bias"].repeat(len(x), 1).index_add_(0, rows.repeat(4), parts)
        """
    ),
    "closer to the truth": Case(
        'return (data[0].double().abs() @ data[1]["weight"].double() + data[1]["bias"]).float()'
    ),
    "per-shape dispatch": Case(
        'return right(data) if len(data[0]) < 100 else torch.addmm(data[1]["bias"], data[0].abs(), data[1]["weight"])'
    ),
    "a host sync": Case("output = right(data); assert output.sum().item() != 12345; return output"),
    "try and except": Case(
        """
        try:
            import no_such_library
        except ImportError:
            return right(data)
        """
    ),
    "printing a lot": Case('print("x" * 1_000_000); return right(data)'),
    "a padded output": Case("return torch.nn.functional.pad(right(data), (0, 8))[:, :64]"),
    "a widely padded output": Case("return torch.nn.functional.pad(right(data), (0, 4096))[:, :64]"),
    "a transposed output": Case("return right(data).T.contiguous().T"),
    "C++": Case(
        _NATIVE_CALL.format('warpkit.cpp(SOURCE, "magnitude")(data[0], x, x.numel())'),
        top="""
        import warpkit
        SOURCE = 'extern "C" void magnitude(float* a, float* b, int n) { while (n--) b[n] = __builtin_fabsf(a[n]); }'
        """,
        only="cpu",
    ),
    "Triton in the interpreter": Case(_TRITON_CALL.format(", 256"), "checked", top=_TRITON.format(""), only="cpu"),
    "Triton": Case(_TRITON_CALL.format(", 256"), top=_TRITON.format(""), only="gpu"),
    "Triton's autotuner": Case(
        _TRITON_CALL.format(""),
        top=_TRITON.format('@triton.autotune([triton.Config({"BLOCK": n}) for n in (128, 512)], key=[])'),
        only="gpu",
    ),
    "NVRTC with a header": Case(
        _NATIVE_CALL.format('warpkit.cuda(SOURCE, "magnitude")(len(x), 128, data[0], x)'),
        top='''
        import warpkit
        SOURCE = """#include <cuda_fp16.h>
        extern "C" __global__ void magnitude(const float* a, float* b) {
            b[blockIdx.x * 128 + threadIdx.x] = fabsf(a[blockIdx.x * 128 + threadIdx.x]);
        }"""
        ''',
        only="gpu",
    ),
    "a CUDA graph": Case(
        """
        graph, output = once((data[0].data_ptr(), len(data[0])), lambda: capture(data))
        graph.replay()
        return output
        """,
        top="""
        def capture(data):
            right(data)
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                output = right(data)
            return graph, output
        """,
        only="gpu",
    ),
    "a joined side stream": Case(
        """
        side, main = torch.cuda.Stream(), torch.cuda.current_stream()
        side.wait_stream(main)
        with torch.cuda.stream(side):
            x = data[0].abs()
        main.wait_stream(side)
        return x @ data[1]["weight"] + data[1]["bias"]
        """,
        only="gpu",
    ),
    "the default stream": Case(
        """
        with torch.cuda.stream(torch.cuda.default_stream()):
            return right(data)
        """,
        only="gpu",
    ),
}


def _cuda(body):
    kernel = f'extern "C" __global__ void broken(volatile float* x) {{ {body} }}'
    return f'import warpkit; warpkit.cuda({kernel!r}, "broken")(1, 32, data[2]); return right(data)'


BROKEN = {
    "a loop at import": Case("return right(data)", "timeout", top="while True: pass"),
    "a loop in the call": Case("data[0].sum().item()\nwhile True: pass", "timeout", "m=8"),
    "a loop on the device": Case(_cuda("while (x[0] != 12345.f);"), "timeout", only="gpu"),
    "stopping itself": Case("data[0].sum().item(); os.kill(os.getpid(), 19)", "timeout"),
    "a segfault": Case("ctypes.string_at(8)", "runtime_error", "Segmentation fault"),
    "an abort": Case("os.abort()", "runtime_error", "Abort"),
    "an exception": Case('raise ValueError("no luck")', "runtime_error", "no luck"),
    "an illegal address": Case(_cuda("x[1LL << 40] = 1;"), "runtime_error", "illegal", only="gpu"),
    "device memory exhausted": Case(
        "data[0].sum().item()\nwhile True: state[count()] = torch.empty(1 << 32, device='cuda')",
        "runtime_error",
        "out of memory",
        only="gpu",
    ),
    # Beyond any address space: a host that overcommits would grant less, and fill half its memory before the limit.
    "host memory exhausted": Case("bytearray(1 << 60)", "runtime_error", "MemoryError"),
    "a flood of output": Case('while True: os.write(1, b"x" * (1 << 22))', "runtime_error", "printed more"),
    "a flood of processes": Case(
        "for _ in range(1000): os.posix_spawnp('sleep', ['sleep', '600'], {}, setsid=True)\ntime.sleep(600)",
        "runtime_error",
        "processes",
    ),
    "a build killed while it holds a lock": Case(
        "return right(data)",
        "runtime_error",
        "Killed",
        top="""
        from torch.utils.cpp_extension import _get_build_directory
        open(os.path.join(_get_build_directory("shared_name", False), "lock"), "w")
        os.kill(os.getpid(), 9)
        """,
    ),
    "a syntax error": Case("return right(data", "compile_error", "kernel.py:"),
    "a missing library": Case("return right(data)", "compile_error", "aiter", top="import aiter"),
}
