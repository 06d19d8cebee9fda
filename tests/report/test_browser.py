"""The page as a reader uses it, in headless Chromium."""

import random

from warpwright import report
from warpwright.records import Source
from warpwright.report.chunks import SIZE

HOSTILE = (
    "</script><script>alert(1)</script><img src=x onerror=alert(2)><a href='about:blank'>link</a>"
    "<!-- {{ 7*7 }} %{y} &amp; \u2028\\n \U0001f600"
)


def pane(page, id, tab):
    page.click(f"#tabs >> text={tab}")
    page.wait_for_selector(f"body[data-drawn^='{id}'][data-drawn*='{tab}']")
    return page.text_content("#pane")


def pick(page, id):
    page.click(f".row[data-id='{id}'] .idea")
    page.wait_for_selector(f"body[data-drawn^='{id}']")


def rows(page):
    return page.eval_on_selector_all(".row", "rows => rows.map(row => row.dataset.id)")


def traces(page, chart):
    return page.eval_on_selector(chart, "chart => chart.data.map(({name, x, y}) => ({name, x, y}))")


def test_a_reader_sees_the_best_and_clicks_through_its_lineage(search, visit):
    root = search.add(20, wins=True, text="a = 1\nb = 2\nc = 3\n")
    broken = search.add(None, root)
    slower = search.add(30, root, text="a = 1\nb = 5\nc = 3\n")
    best = search.add(5, broken, slower, wins=True)
    lucky = search.add(4, best)
    search.end()
    page = visit(report.write())

    figures = page.locator(".figure .value").all_text_contents()
    assert figures == ["5.00 µs", "8.00×", "80%", "4.00×", "5", "$1.25"]  # noqa: RUF001
    assert rows(page) == [root, slower, broken, best, lucky]
    assert f"beat {root} (20.00 µs)" in pane(page, best, "Verdict")
    bars = {trace["name"]: trace["y"] for trace in traces(page, "#shapes")}
    assert bars == {"Baseline": [20, 80], "Ours": [2.5, 10], "Floor": [2, 8]}
    page.click("#axes >> text=Cost")
    page.wait_for_selector("#progress >> text=$")
    assert {"name": "Won its duel", "x": [0.25, 1], "y": [20, 5]} in traces(page, "#progress")

    pick(page, slower)
    pane(page, slower, "Diff")
    assert page.locator(".removed, .added").all_text_contents() == ["b = 2\n", "b = 5\n"]
    assert "Diagnosis" in pane(page, slower, "Profile")
    page.press("#tree", "ArrowDown")
    assert "wrong toy" in pane(page, broken, "Verdict")
    page.go_back()
    page.wait_for_selector(f"body[data-drawn^='{slower}']")

    dot = page.locator("#progress .point").first.bounding_box()
    page.mouse.move(dot["x"] + 3, dot["y"] + 3)
    page.wait_for_selector("#progress .hovertext")
    page.mouse.click(dot["x"] + 3, dot["y"] + 3)
    page.wait_for_selector(f"body[data-drawn^='{root}']")
    page.fill("#filter", "WRONG")
    assert rows(page) == [broken]


def test_hostile_text_stays_text(new_search, visit):
    new_search("another").end()
    search = new_search(HOSTILE)
    root = search.add(20, wins=True)
    broken = search.add(None, root, text=f"{HOSTILE}\n\u202e\x1b")
    search.end()
    page = visit(report.write())

    assert page.text_content("h1") == HOSTILE
    assert HOSTILE in page.text_content("#runs")
    assert HOSTILE[:40] in pane(page, root, "Profile")
    assert HOSTILE[:38] in page.text_content("#shapes .xtick")
    dot = page.locator("#progress .point").first.bounding_box()
    page.mouse.move(dot["x"] + 3, dot["y"] + 3)
    assert HOSTILE[:70] in page.text_content("#progress .hovertext")
    pick(page, broken)
    assert f"wrong {HOSTILE}" in pane(page, broken, "Verdict")
    assert pane(page, broken, "Source") == f"kernel.py{HOSTILE}\n\\u202e\\u001b\n"
    assert HOSTILE in pane(page, broken, "Diff")
    assert pane(page, broken, "Prompt") == f"userask\n\n{HOSTILE}\n"
    assert pane(page, broken, "Reply") == f"answer\n\n\n{HOSTILE}"
    assert page.locator("main img, main script, main a:not(.id)").count() == 0

    page.select_option("#boards", index=1)
    page.wait_for_selector("h1 >> text=another")
    assert "No candidates" in page.text_content("#tree")


def test_a_large_board_is_folded_and_any_candidate_can_be_found(search, store, visit):
    generator = random.Random(0)
    with store.transaction():
        ids = [search.add(20, wins=True)]
        for number in range(2 * SIZE):
            ids.append(search.add(21 + number, generator.choice(ids), cost=None))
        waiting = store.candidates.add(search.setup.board, Source(files={"kernel.py": ""}), "user", "", ids[-1:]).id
    page = visit(report.write())

    assert rows(page) == ids[:1]
    assert page.locator("#axes button").all_text_contents() == ["Time", "Tokens", "Candidates"]
    page.evaluate("id => location.hash = id", waiting)
    assert "not been evaluated" in pane(page, waiting, "Verdict")
    pick(page, ids[-1])
    assert f"TIME = {20 + 2 * SIZE}" in pane(page, ids[-1], "Source")

    for _ in range(30):
        before, after = ([generator.choice("abc") for _ in range(generator.randrange(12))] for _ in range(2))
        changes = page.evaluate("([before, after]) => changes(before, after)", [before, after])
        assert [line for kind, line in changes if kind != "added"] == before
        assert [line for kind, line in changes if kind != "removed"] == after


def test_an_open_page_follows_a_search_to_its_end(search, visit, tmp_path, monkeypatch):
    monkeypatch.setattr(report.page, "LEAST_PAUSE_SECONDS", 0.1)
    root = search.add(20, wins=True)
    following = report.follow("my #1 report.html", sleep=lambda seconds: None)
    page = visit(first := next(following))
    pane(page, root, "Source")
    assert "live" in page.text_content("#written")

    child = search.add(10, root, wins=True)
    assert next(following).bytes == first.bytes
    page.wait_for_selector(f"body[data-drawn^='{child}'][data-drawn*='Source']")

    search.end()
    assert [written.running for written in following] == [False]
    page.wait_for_selector("#runs >> text=Stopped")
    assert "live" not in page.text_content("#written")
    assert [path.name for path in tmp_path.iterdir() if "warpwright.db" not in path.name] == ["my #1 report.html"]
