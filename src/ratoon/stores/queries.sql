-- Queries that every SQL store shares. Each follows a line with its name.

-- name: find
SELECT name, id, workflow, created_at, updated_at, status, turn, questions, tokens, wake_at, seen,
    caller, misfit, tried_by, posted, owner, epoch
FROM threads WHERE name = ?

-- name: threads
SELECT name, id, workflow, created_at, updated_at, status, turn, questions, tokens, wake_at, seen,
    caller, misfit, tried_by, posted
FROM threads WHERE turn > 0 {filters} ORDER BY id DESC LIMIT ?

-- name: create
INSERT INTO threads
(name, workflow, created_at, updated_at, status, turn, questions, tokens, seen, posted, owner, epoch)
SELECT ?, ?, ?, ?, 'running', 0, 0, 0, 0, 0, ?, 1 WHERE NOT EXISTS (SELECT 1 FROM threads WHERE name = ?)
ON CONFLICT (name) DO NOTHING RETURNING id

-- name: claim
UPDATE threads SET owner = ?, epoch = ?, workflow = ? WHERE id = ?

-- name: append
INSERT INTO ledger (id, records) SELECT ?, ? FROM threads
WHERE id = ? AND epoch = ? AND owner = ? AND EXISTS (SELECT 1 FROM ledger WHERE id = ?)

-- name: owned
SELECT id, epoch, (SELECT max(l.id) FROM ledger l WHERE l.id > t.id << 32 AND l.id < (t.id + 1) << 32), posted
FROM threads t WHERE id IN ({keys}) AND owner = ? ORDER BY id

-- name: add_records
INSERT INTO ledger (id, records) VALUES (?, ?)

-- name: head
UPDATE threads SET status = ?, turn = ?, questions = ?, tokens = ?, wake_at = ?, seen = ?,
    caller = ?, misfit = ?, tried_by = ?, updated_at = ? WHERE id = ?

-- name: release
UPDATE threads SET owner = NULL WHERE id = ? AND epoch = ?

-- name: read
SELECT id, records FROM ledger WHERE id > ? AND id < ? ORDER BY id

-- name: snapshot
SELECT seq, state FROM snapshots WHERE thread = ?

-- name: save_snapshot
INSERT INTO snapshots (thread, seq, state) VALUES (?, ?, ?)
ON CONFLICT (thread) DO UPDATE SET seq = excluded.seq, state = excluded.state

-- name: post
UPDATE threads SET posted = posted + ? WHERE id = ? AND posted = coalesce(?, posted) RETURNING posted

-- name: add_mail
INSERT INTO mail (id, item) VALUES (?, ?)

-- name: mail
SELECT id, item FROM mail WHERE id > ? AND id < ? ORDER BY id

-- name: consume
DELETE FROM mail WHERE id = ?

-- name: posted
SELECT id, posted FROM threads WHERE id IN ({keys}) AND posted > 0

-- name: due
-- The concatenation keeps SQLite from reading every paused thread through the index on status.
SELECT name, id, workflow, created_at, updated_at, status, turn, questions, tokens, wake_at, seen,
    caller, misfit, tried_by, posted, owner, epoch
FROM threads WHERE turn > 0 AND id IN (
    SELECT id FROM threads WHERE status = 'running'
    UNION ALL SELECT id FROM threads WHERE wake_at <= ? AND status || '' = 'paused'
    UNION ALL SELECT id FROM threads WHERE posted > seen AND status || '' = 'paused'
)

-- name: calls_of
WITH RECURSIVE calls (id) AS (
    SELECT id FROM threads WHERE caller = ?
    UNION SELECT t.id FROM threads t, calls WHERE t.caller = calls.id
)
SELECT name, id, workflow, created_at, updated_at, status, turn, questions, tokens, wake_at, seen,
    caller, misfit, tried_by, posted
FROM threads WHERE id IN (SELECT id FROM calls) ORDER BY id

-- name: add_request
INSERT INTO requests (thread, name, turn) VALUES (?, ?, ?)

-- name: request
SELECT turn FROM requests WHERE thread = ? AND name = ?

-- name: cached
SELECT entry FROM cache WHERE key = ? AND (expires IS NULL OR expires > ?)

-- name: cache
INSERT INTO cache (key, node, entry, expires) VALUES (?, ?, ?, ?)
ON CONFLICT (key) DO UPDATE SET entry = excluded.entry, expires = excluded.expires

-- name: evict
DELETE FROM cache WHERE node = coalesce(?, node)

-- name: expire_cache
DELETE FROM cache WHERE expires <= ?

-- name: old
SELECT id FROM threads t
WHERE updated_at <= ? AND workflow = coalesce(?, workflow) AND owner IS NULL AND (
    (caller IS NULL AND status IN ('completed', 'cancelled'))
    OR (caller IS NOT NULL AND NOT EXISTS (SELECT 1 FROM threads c WHERE c.id = t.caller))
)
LIMIT 500

-- name: delete_rows
DELETE FROM {table} WHERE id > ? AND id < ?

-- name: delete_by_thread
DELETE FROM {table} WHERE {column} = ?
