"""The example is a store of the first released format, so it must never be rewritten in a later one."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

from warpwright import api, report
from warpwright.db import Store

EXAMPLE = Path(__file__).parents[2] / "examples/nvfp4-gemv.db"


def schema(path):
    with closing(sqlite3.connect(path)) as connection:
        return sorted(connection.execute("select name, sql from sqlite_master"))


def test_a_store_of_format_1_opens_whole(tmp_path):
    db = shutil.copy(EXAMPLE, tmp_path / "old.db")
    with closing(sqlite3.connect(db)) as connection:
        assert connection.execute("pragma user_version").fetchone() == (1,)
    best = api.best("nvfp4-gemv", db=db)
    assert (best.id, round(best.score_us, 2), best.duel.sanitizer) == ("96efb2f459", 23.17, "clean")
    assert [step.origin for step in api.lineage("93bf", db=db)] == ["shipped", "rewrite", "tuned"]
    shown = [api.show(candidate.id, db=db) for candidate in api.candidates("nvfp4-gemv", db=db)]
    assert len(shown) == 7 and all("custom_kernel" in candidate.files["kernel.py"] for candidate in shown)
    assert best.id in report.write(tmp_path, db=db).path.read_text()
    Store(tmp_path / "new.db", create=True).close()
    assert schema(db) == schema(tmp_path / "new.db")
