import shutil

import pytest

from warpwright.db import Store, Usage
from warpwright.records import Brief, Duel, Hardware, Launch, Setup, ShapeResult, Source, Verdict

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


class Search:
    """Writes a made-up search to a store. `word` goes into every text that a model or a problem's file can choose."""

    def __init__(self, store, word="toy"):
        self.store, self.word = store, word
        self.shapes = [{"m": 1, word: word}, {"m": 4, word: word}]
        brief = Brief(name=word, version="1", description=word, tests=[], benchmarks=self.shapes, baseline=word)
        hardware = Hardware(kind="cuda", name=f"GPU {word}", arch="sm_90", cores=100)
        self.setup = Setup(brief=brief, hardware=hardware, data="full", timer="cupti", libraries={})
        store.boards.add(self.setup)
        self.run = store.runs.start(self.setup.board, {"model": {"base_url": "http://me:secret@localhost"}}, {}).id

    def verdict(self, time_us):
        if time_us is None:
            return Verdict(status="wrong", message=f"wrong {self.word}", output=f"printed {self.word}")
        figures = {"bytes": 64, "flops": 0, "spread_us": 0.1, "launch_us": 3.5, "calls": 10}
        figures["launches"] = [Launch(name=self.word, time_us=time_us)]
        shapes = [
            ShapeResult(shape=shape, time_us=time_us * scale, baseline_us=40 * scale, floor_us=4 * scale, **figures)
            for shape, scale in zip(self.shapes, (0.5, 2), strict=True)
        ]
        return Verdict(status="ok", score_us=time_us, shapes=shapes)

    def add(self, time_us, *parents, text=None, wins=False, cost=0.25):
        store, board, word = self.store, self.setup.board, self.word
        call = store.calls.reserve(self.run, "patch", parents, [{"role": "user", "content": f"ask\n\n{word}\n"}]).id
        store.calls.reply(call, f"answer\n\n\n{word}", "stop", Usage(1000, 234, cost=cost))
        source = Source(files={"kernel.py": text or f"# {word}\nTIME = {time_us}\n"})
        candidate = store.candidates.add(board, source, "patch", f"{time_us} {word}", parents, run=self.run, call=call)
        store.evaluations.record(candidate, self.setup.key, verdict := self.verdict(time_us))
        if wins:
            best = store.duels.best(board)
            duel = Duel(verdict=verdict, won=True, best_us=best and best.score_us)
            store.duels.record(candidate, best, self.setup.key, duel)
        return candidate.id

    def end(self):
        self.store.runs.update(self.run, 75, f"Stopped: {self.word}")


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("WARPWRIGHT_DB", raising=False)
    with Store("warpwright.db") as store:
        yield store


@pytest.fixture
def new_search(store):
    return lambda word="toy": Search(store, word)


@pytest.fixture
def search(new_search):
    return new_search()


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=FLAGS)


@pytest.fixture
def visit(browser):
    """Opens a report with no network. The test fails if the page logs an error, opens a dialog or asks for a URL."""
    context, faults = browser.new_context(offline=True, viewport={"width": 1440, "height": 1080}), []
    context.set_default_timeout(60_000)

    def open_page(report):
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("console", lambda line: "ERR_FILE_NOT_FOUND" in line.text or faults.append(line.text))
        page.on("request", lambda request: request.url.startswith("file:") or faults.append(request.url))
        page.goto(report.path.absolute().as_uri())
        page.wait_for_selector("body[data-drawn]")
        return page

    yield open_page
    context.close()
    assert faults == []
