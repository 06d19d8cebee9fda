"""The schema, as migrations. A released migration never changes: append another.

The format is more than the tables. Columns hold `Brief`, `Hardware`, `Launch`, `Binary`, `Trial`, `Yardstick`,
`Steering`, `Budget` and `Price` as JSON, and these refuse fields that they do not know. Keys are `Source.hash`,
`Setup.board` and `Setup.key`. A change to any of them needs a migration too, if only an empty one, so that an older
release refuses the file.
"""

import sqlite3
from functools import partial
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sqlite_utils import Database

APPLICATION_ID = int.from_bytes(b"Warp")

# Times are seconds since the epoch. Long texts have tables of their own, so that listings and sums stay quick.
# The indexes by run hold all that a run's spend is summed from.
_INITIAL = """
create table boards (
    id text primary key,
    problem text not null,
    location text,
    target text,
    brief text not null,
    hardware text not null,
    data text not null,
    timer text not null,
    used_at real not null
);
create table environments (
    id text primary key,
    board text not null references boards,
    libraries text not null
);
create table runs (
    id integer primary key,
    board text not null references boards,
    settings text not null,
    budget text not null,
    started_at real not null,
    updated_at real not null,
    elapsed_s real not null default 0,
    ending text
);
create table sources (
    hash text primary key,
    files text not null
);
create table calls (
    seq integer primary key,
    id text not null unique,
    run integer not null references runs,
    kind text not null,
    parents text not null,
    model text,
    reserved_tokens integer not null,
    reserved_cost real,
    created_at real not null,
    finished_at real,
    finish_reason text,
    input_tokens integer,
    output_tokens integer,
    cached_tokens integer,
    reasoning_tokens integer,
    cost real,
    outcome text not null,
    reason text not null default ''
);
create index calls_by_run on calls (
    run, outcome, created_at, input_tokens, output_tokens, reserved_tokens, cost, reserved_cost
);
create table transcripts (
    call text primary key references calls (id),
    messages text not null,
    reply text
);
create table evaluations (
    id integer primary key,
    source text not null references sources,
    environment text not null references environments,
    in_duel integer not null,
    status text not null,
    score_us real,
    seconds real not null,
    created_at real not null,
    message text not null,
    binaries text not null,
    output text not null,
    check ((status = 'ok') = (score_us is not null))
);
create index evaluations_by_source on evaluations (source, environment);
create table shape_results (
    evaluation integer not null references evaluations,
    position integer not null,
    shape text not null,
    bytes integer not null,
    flops integer not null,
    baseline_us real not null,
    floor_us real not null,
    time_us real not null,
    spread_us real not null,
    launch_us real not null,
    calls integer not null,
    launches text not null,
    primary key (evaluation, position)
);
create table candidates (
    seq integer primary key,
    id text not null unique,
    board text not null references boards,
    run integer references runs,
    source text not null references sources,
    origin text not null,
    idea text not null,
    call text unique references calls (id),
    evaluation integer references evaluations,
    created_at real not null
);
create index candidates_by_board on candidates (board);
create index candidates_by_run on candidates (run, created_at);
create index candidates_by_source on candidates (source, board);
create table parents (
    candidate text not null references candidates (id),
    position integer not null,
    parent text not null references candidates (id),
    primary key (candidate, position)
) without rowid;
create index parents_by_parent on parents (parent);
create table duels (
    id integer primary key,
    board text not null references boards,
    challenger text not null references candidates (id),
    best text references candidates (id),
    evaluation integer not null references evaluations,
    best_evaluation integer references evaluations,
    won integer not null,
    crowned integer not null,
    best_us real,
    noise real not null,
    sanitizer text not null,
    counters text not null,
    created_at real not null
);
create index duels_by_board on duels (board, crowned);
create index duels_by_challenger on duels (challenger);
create table tunings (
    id integer primary key,
    board text not null references boards,
    source text not null references sources,
    run integer references runs,
    trials text not null,
    created_at real not null
);
create index tunings_by_board on tunings (board, source)
"""

MIGRATIONS = {"001_initial": _INITIAL}


def migrate(connection: sqlite3.Connection) -> None:
    """Apply what is pending, inside the caller's transaction."""
    # Imported here because it takes longer to import than a reading command takes to run.
    from sqlite_utils import Database, Migrations

    migrations = Migrations("warpwright")
    for name, script in MIGRATIONS.items():
        migrations(name=name)(partial(_run, script))  # type: ignore[type-var]
    migrations.apply(Database(connection, execute_plugins=False))
    connection.execute(f"pragma application_id = {APPLICATION_ID}")
    connection.execute(f"pragma user_version = {len(MIGRATIONS)}")


def _run(script: str, database: "Database") -> None:
    for statement in script.split(";"):  # `executescript` would commit the transaction
        database.execute(statement)
