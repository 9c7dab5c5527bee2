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
    wake_at REAL,
    seen INTEGER NOT NULL,
    posted INTEGER NOT NULL,
    owner TEXT,
    epoch INTEGER NOT NULL
);
CREATE INDEX threads_by_status ON threads (status, id);
CREATE INDEX threads_by_workflow ON threads (workflow, id);
CREATE INDEX threads_asking ON threads (id) WHERE questions > 0;
CREATE INDEX threads_sleeping ON threads (wake_at) WHERE wake_at IS NOT NULL;
CREATE INDEX threads_with_news ON threads (id) WHERE posted > seen;

-- A row holds the records that one thread added in one commit. Its id is the thread's id times 2^32 plus
-- the seq of its last record, so the table needs no second index and a commit touches one page.
CREATE TABLE ledger (id INTEGER PRIMARY KEY, records BLOB NOT NULL);

CREATE TABLE snapshots (thread INTEGER PRIMARY KEY, seq INTEGER NOT NULL, state BLOB NOT NULL);

-- Numbered like the ledger's rows.
CREATE TABLE mail (id INTEGER PRIMARY KEY, item BLOB NOT NULL);

CREATE TABLE requests (
    thread INTEGER NOT NULL, name BLOB NOT NULL, turn INTEGER NOT NULL, PRIMARY KEY (thread, name)
) WITHOUT ROWID;

CREATE TABLE cache (key BLOB PRIMARY KEY, entry BLOB NOT NULL, expires REAL);

-- name: 2
-- The thread whose queued call this one runs, why workers could not replay it, and which workers those were.
ALTER TABLE threads ADD COLUMN caller INTEGER;
ALTER TABLE threads ADD COLUMN misfit TEXT;
ALTER TABLE threads ADD COLUMN tried_by TEXT NOT NULL DEFAULT '';
CREATE INDEX threads_by_caller ON threads (caller) WHERE caller IS NOT NULL;

-- A cached result is evicted by its node's name.
ALTER TABLE cache ADD COLUMN node TEXT NOT NULL DEFAULT '';

-- The large values that a snapshot refers to.
ALTER TABLE snapshots ADD COLUMN large BLOB;

-- What a thread's records, mail and snapshot refer to. `parts` has the digests of the large values inside this one.
-- `first_byte` is that of `packed`, and tells what kind of value it is without reading it.
CREATE TABLE large_values (
    thread INTEGER NOT NULL, digest BLOB NOT NULL, parts BLOB NOT NULL, first_byte INTEGER NOT NULL,
    packed BLOB NOT NULL, PRIMARY KEY (thread, digest)
);

-- Whose the thread is, its labels as JSON, the roles that its questions are for, and how many inputs are queued.
ALTER TABLE threads ADD COLUMN user_id BLOB;
ALTER TABLE threads ADD COLUMN labels TEXT;
ALTER TABLE threads ADD COLUMN priority INTEGER NOT NULL DEFAULT 0;
ALTER TABLE threads ADD COLUMN addressed TEXT NOT NULL DEFAULT '';
ALTER TABLE threads ADD COLUMN queued INTEGER NOT NULL DEFAULT 0;
CREATE INDEX threads_with_queue ON threads (id) WHERE queued > 0;

-- The index of users, labels and the roles in `addressed`. A tag is a digest of one of them.
CREATE TABLE tags (tag BLOB NOT NULL, thread INTEGER NOT NULL, PRIMARY KEY (tag, thread)) WITHOUT ROWID;
CREATE INDEX tags_by_thread ON tags (thread);

-- State that threads share. `holder` is a user, or empty for the whole app.
CREATE TABLE memory (holder BLOB NOT NULL, key BLOB NOT NULL, value BLOB NOT NULL, PRIMARY KEY (holder, key));

-- Whether the store is encrypted, and the keys that have written to it. See keyring.py.
CREATE TABLE keyring (id BLOB PRIMARY KEY, value BLOB NOT NULL) WITHOUT ROWID;

-- The user whose thread made a cached result.
ALTER TABLE cache ADD COLUMN user_id BLOB;
CREATE INDEX cache_by_user ON cache (user_id) WHERE user_id IS NOT NULL;
