-- Queries that every SQL store shares. Each follows a line with its name.

-- name: find
SELECT name, id, workflow, created_at, updated_at, status, turn, questions, tokens, owner, epoch
FROM threads WHERE name = ?

-- name: threads
SELECT name, id, workflow, created_at, updated_at, status, turn, questions, tokens
FROM threads WHERE turn > 0 {filters} ORDER BY id DESC LIMIT ?

-- name: create
INSERT INTO threads (name, workflow, created_at, updated_at, status, turn, questions, tokens, owner, epoch)
VALUES (?, ?, ?, ?, 'running', 0, 0, 0, ?, 1) RETURNING id

-- name: claim
UPDATE threads SET owner = ?, epoch = epoch + 1, workflow = ? WHERE id = ?

-- name: append
INSERT INTO ledger (id, records) SELECT ?, ? FROM threads WHERE id = ? AND epoch = ? AND owner IS NOT NULL

-- name: owns
SELECT 1 FROM threads WHERE id = ? AND epoch = ? AND owner IS NOT NULL

-- name: head
UPDATE threads SET status = ?, turn = ?, questions = ?, tokens = ?, updated_at = ? WHERE id = ?

-- name: release
UPDATE threads SET owner = NULL WHERE id = ?

-- name: read
SELECT id, records FROM ledger WHERE id > ? AND id < ? ORDER BY id

-- name: snapshot
SELECT seq, state FROM snapshots WHERE thread = ?

-- name: save_snapshot
INSERT INTO snapshots (thread, seq, state) VALUES (?, ?, ?)
ON CONFLICT (thread) DO UPDATE SET seq = excluded.seq, state = excluded.state
