"""A database whose file goes away at an awkward moment."""

import contextlib

import pytest

from compiled.errors import DatabaseError
from compiled_daemon.store.database import sqlite
from tests.support import delete_in_use

MIGRATIONS = ("CREATE TABLE numbers (value INTEGER)",)
INSERT = "INSERT INTO numbers VALUES (?)"


@pytest.fixture
def path(tmp_path):
    (tmp_path / "state").mkdir()
    return tmp_path / "state/numbers.sqlite"


def opened(path):
    return contextlib.closing(sqlite.Database(path, MIGRATIONS, durable=True))


@pytest.mark.parametrize("lost", ["file", "folder"])
async def test_loss_while_it_is_opened_is_a_named_problem(path, monkeypatch, lost):
    def open_and_lose(*arguments, real=sqlite._open):
        connection = real(*arguments)
        path.unlink() if lost == "file" else delete_in_use(path.parent)
        return connection

    monkeypatch.setattr(sqlite, "_open", open_and_lose)
    with opened(path) as database:
        assert f"cannot use {path}" in database.problem
        with pytest.raises(DatabaseError, match="cannot use"):
            await database.execute(INSERT, [1])


async def test_writes_go_on_when_the_same_file_comes_back(path, tmp_path):
    with opened(path) as database:
        await database.execute(INSERT, [1])
        path.parent.rename(tmp_path / "away")
        path.parent.symlink_to("nowhere")  # As with a lost mount, no folder can be made here.
        with pytest.raises(DatabaseError, match="cannot write"):
            await database.execute(INSERT, [2])
        path.parent.unlink()
        (tmp_path / "away").rename(path.parent)
        await database.execute(INSERT, [3])
        assert database.read("SELECT value FROM numbers") == [(1,), (3,)]
