-- The SQLite store's format. Each version's statements lead from the one before it, and never change.

-- name: 1
CREATE TABLE threads (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    name BLOB NOT NULL UNIQUE,  -- The thread id. Bytes, because TEXT cannot hold every str.
    workflow TEXT NOT NULL,
    created_at REAL NOT NULL,
    updated_at REAL NOT NULL,
    status TEXT NOT NULL,
    turn INTEGER NOT NULL,
    questions INTEGER NOT NULL,
    tokens INTEGER NOT NULL,
    owner TEXT,
    epoch INTEGER NOT NULL
);
CREATE INDEX threads_by_status ON threads (status, id);
CREATE INDEX threads_by_workflow ON threads (workflow, id);
CREATE INDEX threads_asking ON threads (id) WHERE questions > 0;

-- A row holds the records that one thread added in one commit. Its id is the thread's id times 2^32 plus
-- the seq of its last record, so the table needs no second index and a commit touches one page.
CREATE TABLE ledger (id INTEGER PRIMARY KEY, records BLOB NOT NULL);

CREATE TABLE snapshots (thread INTEGER PRIMARY KEY, seq INTEGER NOT NULL, state BLOB NOT NULL);
