"""The recipes' jobs. The headers of observed ones are kept once, however many have read them."""

from __future__ import annotations

import hashlib
import sqlite3
import threading
import zlib

import msgspec
from cachetools import LRUCache, cached
from msgspec.structs import replace

from compiled.compilers.job import Job
from compiled.protocol.records import File

SIZE_QUERY = "SELECT (SELECT total(size) FROM jobs) + (SELECT total(length(text)) FROM headers)"
_LINK_BYTES = 100


def add(db: sqlite3.Connection, content: str, job: Job) -> int:
    """Stores the job unless it is there, and returns the bytes that this took."""
    if db.execute("SELECT 1 FROM jobs WHERE content = ?", [content]).fetchone():
        return 0
    texts: dict[bytes, bytes] = {}

    def emptied(file: File | None) -> File | None:
        if not (file and file.content):
            return file
        digest = file.digest or hashlib.sha256(file.content).digest()
        texts[digest] = file.content
        return replace(file, content=b"", digest=digest)

    if observed := job.observed:
        answers = {path: emptied(file) for path, file in observed.answers.items()}
        job = replace(job, observed=replace(observed, answers=answers))
    packed = zlib.compress(msgspec.msgpack.encode(job), 1)
    size = len(packed) + _LINK_BYTES * len(texts)
    db.execute("INSERT INTO jobs VALUES (?, ?, ?)", (content, size, packed))
    db.executemany("INSERT OR IGNORE INTO reads VALUES (?, ?)", ((content, each) for each in texts))
    lacking = (
        "SELECT digest FROM reads LEFT JOIN headers USING (digest) "
        "WHERE content = ? AND headers.rowid IS NULL"
    )
    for (digest,) in db.execute(lacking, [content]).fetchall():
        db.execute(
            "INSERT INTO headers VALUES (?, ?)", (digest, text := zlib.compress(texts[digest], 1))
        )
        size += len(text)
    return size


def read(db: sqlite3.Connection, content: str) -> Job | None:
    if not (row := db.execute("SELECT job FROM jobs WHERE content = ?", [content]).fetchone()):
        return None
    job = msgspec.msgpack.decode(zlib.decompress(row[0]), type=Job)
    if not (observed := job.observed):
        return job
    query = "SELECT digest, text FROM reads JOIN headers USING (digest) WHERE content = ?"
    texts = {digest: _unpacked(text) for digest, text in db.execute(query, [content])}
    answers = {
        path: replace(file, content=texts[file.digest]) if file and file.digest in texts else file
        for path, file in observed.answers.items()
    }
    return replace(job, observed=replace(observed, answers=answers))


@cached(LRUCache(16 << 20, len), lock=threading.Lock())
def _unpacked(packed: bytes) -> bytes:
    """A prewarm holds all its jobs at once, and this way they share their headers in memory too."""
    return zlib.decompress(packed)


def drop_unused(db: sqlite3.Connection) -> None:
    db.execute("DELETE FROM jobs WHERE content NOT IN (SELECT content FROM recipes)")
    db.execute("DELETE FROM reads WHERE content NOT IN (SELECT content FROM jobs)")
    db.execute("DELETE FROM headers WHERE digest NOT IN (SELECT digest FROM reads)")
