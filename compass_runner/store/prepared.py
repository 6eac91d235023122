"""Statements that SQLAlchemy compiles once, and that then go straight to the driver.

`Connection.execute` costs several times what a small query does, and a step makes dozens. So a
statement that never changes is a `Prepared` constant. One that is built on the spot is not.
Without this, a step took 12 to 18% longer, in plans that ran in turns on both versions.
"""

import json
from collections import namedtuple
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import chain
from operator import itemgetter
from typing import Any, Protocol

from sqlalchemy import Boolean, Connection, Insert, Select, Table
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.dml import UpdateBase

from .database import insert
from .schema import Json

_ROWS = 32

Statement = Select[*tuple[Any, ...]] | UpdateBase


class Row(Protocol):
    """A named tuple of columns, from either kind of statement."""

    def __getattr__(self, name: str) -> Any: ...
    def __iter__(self) -> Iterator[Any]: ...


class _Compiled:
    """The SQL for one database and one set of parameter names, and how to convert values."""

    def __init__(self, db: Connection, statement: Statement, given: Mapping[str, Any]) -> None:
        compiled = statement.compile(dialect=db.dialect, column_keys=list(given))
        assert isinstance(compiled, SQLCompiler)
        self.sql = compiled.string
        # These are the values that the statement holds itself. This raises if any is missing.
        self._fixed = dict(compiled.construct_params(dict(given)) or {})
        for name in given:
            del self._fixed[name]
        if isinstance(statement, Insert):
            for column in compiled.insert_prefetch:
                self._fixed[column.name] = column.default.arg  # type: ignore[union-attr]
        names = compiled.positiontup or []
        self._dumped = {name for name in names if _is(Json, compiled.binds[name])}
        # With fewer than two names, `itemgetter` gives no tuple.
        self._in_order: Callable[[Any], Sequence[Any]] = (
            itemgetter(*names) if len(names) > 1 else lambda given: [given[name] for name in names]
        )
        columns = statement.exported_columns
        self._row: Any = namedtuple("Row", map(str, columns.keys()), rename=True)  # type: ignore[misc]
        self._loaded = [
            (at, json.loads if _is(Json, column) else bool)
            for at, column in enumerate(columns)
            if _is(Json, column) or _is(Boolean, column)
        ]

    def parameters(self, given: Mapping[str, Any]) -> Sequence[Any]:
        if self._fixed or self._dumped:
            given = {**self._fixed, **given}
            for name in self._dumped:
                if given[name] is not None:
                    given[name] = json.dumps(given[name])
        return self._in_order(given)

    def row(self, fetched: Sequence[Any]) -> Any:
        values = list(fetched)
        for at, load in self._loaded:
            if values[at] is not None:
                values[at] = load(values[at])
        return self._row._make(values)


def _is(kind: type, column: Any) -> bool:
    return isinstance(column.type, kind)


class Prepared:
    """A statement that is compiled on first use.

    The keywords of a call fill its `bindparam`s. In an INSERT or UPDATE, the other keywords name
    the columns to set.
    """

    def __init__(self, statement: Statement | Callable[[Connection], Statement]) -> None:
        self._statement = statement
        self._compiled: dict[tuple[str, ...], _Compiled] = {}

    @classmethod
    def insert_unless_there(cls, table: Table) -> "Prepared":
        return cls(lambda db: insert(db, table).on_conflict_do_nothing())

    def all(self, db: Connection, /, **given: Any) -> list[Row]:
        compiled = self._compile(db, given)
        with closing(db.connection.cursor()) as cursor:
            cursor.execute(compiled.sql, compiled.parameters(given))
            return [compiled.row(each) for each in cursor.fetchall()]

    def first(self, db: Connection, /, **given: Any) -> Row | None:
        rows = self.all(db, **given)
        return rows[0] if rows else None

    def one(self, db: Connection, /, **given: Any) -> Row:
        [row] = self.all(db, **given)
        return row

    def run(self, db: Connection, /, **given: Any) -> int:
        """Run the statement, and return how many rows it changed."""
        compiled = self._compile(db, given)
        with closing(db.connection.cursor()) as cursor:
            cursor.execute(compiled.sql, compiled.parameters(given))
            return cursor.rowcount

    def run_each(self, db: Connection, rows: Sequence[Mapping[str, Any]]) -> None:
        """Run the statement once for each of `rows`, which must all have the same keys."""
        if rows:
            compiled = self._compile(db, rows[0])
            with closing(db.connection.cursor()) as cursor:
                cursor.executemany(compiled.sql, list(map(compiled.parameters, rows)))

    def insert_all(self, db: Connection, rows: Sequence[Mapping[str, Any]]) -> None:
        """Do what `run_each` does for a plain INSERT, but with many rows in each statement.

        `sqlite3` releases the GIL for each statement, and must then wait to get it back.
        """
        for at in range(0, len(rows), _ROWS):
            compiled, some = self._compile(db, rows[0]), rows[at : at + _ROWS]
            _, _, one_row = compiled.sql.partition(" VALUES ")  # Such as "(?, ?)".
            values = list(chain.from_iterable(map(compiled.parameters, some)))
            with closing(db.connection.cursor()) as cursor:
                cursor.execute(compiled.sql + f", {one_row}" * (len(some) - 1), values)

    def _compile(self, db: Connection, given: Mapping[str, Any]) -> _Compiled:
        key = (db.dialect.name, *given)
        if (compiled := self._compiled.get(key)) is None:
            statement = self._statement(db) if callable(self._statement) else self._statement
            compiled = self._compiled[key] = _Compiled(db, statement, given)
        return compiled
