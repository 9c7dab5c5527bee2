-- Queries that every SQL store shares. Each follows a line with its name.
-- `shared_queries` in database.py fills in the names that begin with a dollar sign.

-- name: stamp
-- Only an encrypted store has one. A write compares it within a statement that it makes anyway.
SELECT value FROM $schema.keyring WHERE length(id) = 0 AND length(value) > 0

-- name: keyring
SELECT id, value FROM $schema.keyring
UNION ALL SELECT NULL, NULL WHERE EXISTS (SELECT 1 FROM $schema.threads) OR EXISTS (SELECT 1 FROM $schema.cache)

-- name: add_to_keyring
INSERT INTO $schema.keyring (id, value) VALUES (?, ?) ON CONFLICT (id) DO NOTHING

-- name: keys_of_thread
SELECT substr(records, 1, {size}) FROM $schema.ledger WHERE id > ? AND id < ?
UNION SELECT substr(item, 1, {size}) FROM $schema.mail WHERE id > ? AND id < ?
UNION SELECT substr(parts, 1, {size}) FROM $schema.large_values WHERE thread = ?

-- name: find
SELECT $info, owner, epoch FROM $schema.threads WHERE name = ?

-- name: threads
SELECT $info FROM $schema.threads WHERE turn > 0 {filters} ORDER BY id DESC LIMIT ?

-- name: tagged
-- SQLite takes the tables of a CROSS JOIN in the order given.
SELECT $info FROM $schema.tags d CROSS JOIN $schema.threads
WHERE d.tag = ? AND id = d.thread AND turn > 0 {filters} ORDER BY d.thread DESC LIMIT {limit}

-- name: has_tag
EXISTS (SELECT 1 FROM $schema.tags o WHERE o.tag = ? AND o.thread = {id})

-- name: count
SELECT count(*) FROM (SELECT 1 FROM $schema.{rows} LIMIT ?) AS counted

-- name: tag
UPDATE $schema.threads SET user_id = ?, labels = ?, priority = ? WHERE id = ?

-- name: forget_tags
DELETE FROM $schema.tags WHERE thread = ? AND length(tag) = ?

-- name: add_tag
INSERT INTO $schema.tags (tag, thread) VALUES (?, ?)

-- name: dequeue
UPDATE $schema.threads SET queued = queued - ? WHERE id = ?

-- name: create
INSERT INTO $schema.threads
(name, workflow, created_at, updated_at, status, turn, questions, tokens, seen, posted, owner, epoch)
SELECT ?, ?, ?, ?, 'running', 0, 0, 0, 0, 0, ?, 1 WHERE NOT EXISTS (SELECT 1 FROM $schema.threads WHERE name = ?)
ON CONFLICT (name) DO NOTHING RETURNING id, EXISTS (SELECT 1 FROM $schema.memory WHERE holder = ?)

-- name: claim
UPDATE $schema.threads SET owner = ?, epoch = ?, workflow = ? WHERE id = ?
RETURNING EXISTS (SELECT 1 FROM $schema.memory WHERE holder = ?)

-- name: append
INSERT INTO $schema.ledger (id, records) SELECT ?, ? FROM $schema.threads
WHERE id = ? AND epoch = ? AND owner = ? AND EXISTS (SELECT 1 FROM $schema.ledger WHERE id = ?)

-- name: owned
SELECT id, epoch, (SELECT max(l.id) FROM $schema.ledger l WHERE l.id > t.id << 32 AND l.id < (t.id + 1) << 32),
    posted, queued, addressed, ($stamp)
FROM $schema.threads t WHERE id IN ({keys}) AND owner = ? ORDER BY id

-- name: add_records
INSERT INTO $schema.ledger (id, records) VALUES (?, ?)

-- name: head
UPDATE $schema.threads SET status = ?, turn = ?, questions = ?, tokens = ?, wake_at = ?, seen = ?,
    caller = ?, misfit = ?, tried_by = ?, addressed = ?, updated_at = ? WHERE id = ?

-- name: release
UPDATE $schema.threads SET owner = NULL WHERE id = ? AND epoch = ?

-- name: read
SELECT id, records FROM $schema.ledger WHERE id > ? AND id < ? ORDER BY id

-- name: has_large
SELECT digest FROM $schema.large_values WHERE thread = ? AND digest IN ({digests})

-- name: read_large
-- Neither database reads a value to tell its length.
SELECT digest, parts, first_byte, length(packed), CASE WHEN length(packed) < ? THEN packed END
FROM $schema.large_values WHERE thread = ? AND digest IN ({digests})

-- name: add_large
INSERT INTO $schema.large_values (thread, digest, parts, first_byte, packed) VALUES (?, ?, ?, ?, ?)

-- name: snapshot
SELECT thread << 32 | seq, state, large FROM $schema.snapshots WHERE thread = ?

-- name: save_snapshot
INSERT INTO $schema.snapshots (thread, seq, state, large) VALUES (?, ?, ?, ?)
ON CONFLICT (thread) DO UPDATE SET seq = excluded.seq, state = excluded.state, large = excluded.large

-- name: post
UPDATE $schema.threads SET posted = posted + ?, queued = queued + ?
WHERE id = ? AND posted = coalesce(?, posted) AND coalesce(($stamp), ?) = ? RETURNING posted

-- name: add_mail
INSERT INTO $schema.mail (id, item) VALUES (?, ?)

-- name: mail
SELECT id, item FROM $schema.mail WHERE id > ? AND id < ? ORDER BY id

-- name: consume
DELETE FROM $schema.mail WHERE id = ?

-- name: posted
SELECT id, posted FROM $schema.threads WHERE id IN ({keys}) AND posted > 0

-- name: counts_as_running
-- The concatenation keeps SQLite from reading every paused thread through the index on status.
id IN (
    SELECT id FROM $schema.threads WHERE status = 'running'
    UNION ALL SELECT id FROM $schema.threads WHERE wake_at <= ? AND status || '' = 'paused'
    UNION ALL SELECT id FROM $schema.threads WHERE posted > seen AND status || '' = 'paused'
    UNION ALL SELECT id FROM $schema.threads WHERE queued > 0 AND status || '' IN ('completed', 'cancelled')
)

-- name: due
-- One page of those. Each part has the limit too, so that none is read whole. Timers are the exception, since their
-- index is not in the order of ids: `id + 0` makes SQLite sort what is due in it, and not walk the table instead.
SELECT $info, owner, epoch FROM $schema.threads WHERE id IN (
    SELECT id FROM (
        SELECT id FROM $schema.threads WHERE status = 'running' AND id > {after} ORDER BY id LIMIT {limit}
    ) AS running UNION ALL SELECT id FROM (
        SELECT id FROM $schema.threads WHERE wake_at <= ? AND id + 0 > {after} ORDER BY id + 0 LIMIT {limit}
    ) AS woken UNION ALL SELECT id FROM (
        SELECT id FROM $schema.threads WHERE posted > seen AND status || '' = 'paused' AND id > {after}
        ORDER BY id LIMIT {limit}
    ) AS with_mail UNION ALL SELECT id FROM (
        SELECT id FROM $schema.threads WHERE queued > 0 AND status || '' IN ('completed', 'cancelled') AND id > {after}
        ORDER BY id LIMIT {limit}
    ) AS between_turns
) ORDER BY id LIMIT {limit}

-- name: calls_of
WITH RECURSIVE calls (id) AS (
    SELECT id FROM $schema.threads WHERE caller = ?
    UNION SELECT t.id FROM $schema.threads t, calls WHERE t.caller = calls.id
)
SELECT $info FROM $schema.threads WHERE id IN (SELECT id FROM calls) ORDER BY id

-- name: add_request
INSERT INTO $schema.requests (thread, name, turn) VALUES (?, ?, ?)

-- name: request
SELECT turn FROM $schema.requests WHERE thread = ? AND name = ?

-- name: cached
SELECT entry FROM $schema.cache WHERE key = ? AND (expires IS NULL OR expires > ?)

-- name: cache
INSERT INTO $schema.cache (key, node, entry, expires, user_id) SELECT ?, ?, ?, ?, ? WHERE coalesce(($stamp), ?) = ?
ON CONFLICT (key) DO UPDATE SET entry = excluded.entry, expires = excluded.expires, user_id = excluded.user_id

-- name: memory
SELECT holder, key, value FROM $schema.memory WHERE holder IN (?, ?)

-- name: holders
SELECT DISTINCT holder FROM $schema.memory WHERE holder <> ?

-- name: recall
SELECT holder, key, value FROM $schema.memory WHERE holder = ? AND key = ?

-- name: remember
INSERT INTO $schema.memory (holder, key, value) VALUES (?, ?, ?)
ON CONFLICT (holder, key) DO UPDATE SET value = excluded.value

-- name: evict
DELETE FROM $schema.cache WHERE node = coalesce(?, node)

-- name: expire_cache
DELETE FROM $schema.cache WHERE expires <= ?

-- name: unbegun
SELECT name, id, owner, epoch FROM $schema.threads WHERE status = 'running' AND turn = 0 ORDER BY id

-- name: old
SELECT id FROM $schema.threads t
WHERE updated_at <= ? AND workflow = coalesce(?, workflow) AND owner IS NULL AND (
    (caller IS NULL AND status IN ('completed', 'cancelled') AND queued = 0)
    OR (caller IS NOT NULL AND NOT EXISTS (SELECT 1 FROM $schema.threads c WHERE c.id = t.caller))
)
LIMIT 500

-- name: delete_rows
DELETE FROM $schema.{table} WHERE id > ? AND id < ?

-- name: delete_by_thread
DELETE FROM $schema.{table} WHERE {column} = ?
