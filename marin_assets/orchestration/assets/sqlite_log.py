"""Making Dagster's SQLite event log quick enough for a step for each asset.

Dagster makes a new engine for every event, so it compiles each statement again. And closing a database's last
connection writes its journal back to the disk. That is most of what a cached step costs, so a run keeps its engines,
and an idle connection for each.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import dagster as dg
import sqlalchemy
from dagster._core.storage.event_log.sqlite.sqlite_event_log import SQLITE_BUSY_TIMEOUT_SECONDS, SqliteEventLogStorage


@contextlib.contextmanager
def keeping_connections(instance: dg.DagsterInstance) -> Iterator[None]:
    """It changes only this instance's object, and only within the block. Each event is still committed at once."""
    log = instance.event_log_storage
    if type(log) is not SqliteEventLogStorage or "_connect" in vars(log):
        yield
        return
    engines: dict[str, sqlalchemy.Engine] = {}
    connect_anew, idle = log._connect, contextlib.ExitStack()

    def make_engine(shard: str) -> sqlalchemy.Engine:
        with connect_anew(shard):  # It creates the tables.
            pass
        options = {"timeout": SQLITE_BUSY_TIMEOUT_SECONDS, "check_same_thread": False}
        engine = sqlalchemy.create_engine(
            log.conn_string_for_shard(shard), poolclass=sqlalchemy.NullPool, connect_args=options
        )
        # A power cut may then lose the last events, but never damages the database. The store has the results.
        sqlalchemy.event.listen(engine, "connect", lambda opened, _: opened.execute("PRAGMA synchronous=NORMAL"))
        idle.enter_context(engine.connect()).exec_driver_sql("PRAGMA schema_version").close()
        return engine

    @contextlib.contextmanager
    def connect(shard: str) -> Iterator[Any]:
        if shard not in engines:
            engines[shard] = make_engine(shard)
        with log._db_lock, engines[shard].begin() as connection:
            yield connection

    vars(log)["_connect"] = connect
    with idle:
        idle.callback(vars(log).pop, "_connect")
        yield
