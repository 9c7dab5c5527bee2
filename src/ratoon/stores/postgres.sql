-- The PostgreSQL store's format, and the queries that only it has. See sqlite.sql for what the tables hold.
-- A version's statements lead from the one before it, and never change.

-- name: 1
CREATE TABLE threads (
    id bigint GENERATED ALWAYS AS IDENTITY (MAXVALUE 2147483646) PRIMARY KEY,
    name bytea NOT NULL UNIQUE,
    workflow text NOT NULL,
    created_at double precision NOT NULL,
    updated_at double precision NOT NULL,
    status text NOT NULL,
    turn bigint NOT NULL,
    questions bigint NOT NULL,
    tokens bigint NOT NULL,
    wake_at double precision,
    seen bigint NOT NULL,
    posted bigint NOT NULL,
    owner text,
    epoch bigint NOT NULL,
    job bigint  -- The job that will wake it, if one is in the queue.
) WITH (fillfactor = 80);
CREATE INDEX threads_by_status ON threads (status, id);
CREATE INDEX threads_by_workflow ON threads (workflow, id);
CREATE INDEX threads_asking ON threads (id) WHERE questions > 0;
CREATE INDEX threads_sleeping ON threads (wake_at) WHERE wake_at IS NOT NULL AND job IS NULL;
CREATE INDEX threads_to_watch ON threads (id)
    WHERE job IS NULL AND (status = 'running' OR (status = 'paused' AND posted > seen));
CREATE INDEX threads_queued ON threads (job) WHERE job IS NOT NULL;

CREATE TABLE ledger (id bigint PRIMARY KEY, records bytea NOT NULL);
CREATE TABLE snapshots (thread bigint PRIMARY KEY, seq bigint NOT NULL, state bytea NOT NULL);
CREATE TABLE mail (id bigint PRIMARY KEY, item bytea NOT NULL);
CREATE TABLE requests (thread bigint, name bytea, turn bigint NOT NULL, PRIMARY KEY (thread, name));
CREATE TABLE cache (key bytea PRIMARY KEY, entry bytea NOT NULL, expires double precision);

-- One row for each store object that writes. Its threads are its own until `expires`. `receipt` counts its
-- transactions, so that it can find out whether one committed whose reply it never got.
CREATE TABLE owners (name text PRIMARY KEY, expires timestamptz NOT NULL, receipt bigint NOT NULL) WITH (fillfactor = 20);

-- A function keeps its plan from call to call, which a statement cannot do behind a pooler. The lock makes a
-- takeover wait for a write that has passed the fence. Writing the same row again changes nothing.
CREATE FUNCTION append(place bigint, data bytea, thread bigint, its_epoch bigint) RETURNS SETOF boolean
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM ratoon.threads WHERE id = thread AND epoch = its_epoch AND owner IS NOT NULL FOR SHARE;
    IF FOUND THEN
        INSERT INTO ratoon.ledger VALUES (place, data) ON CONFLICT DO NOTHING;
        RETURN NEXT true;
    END IF;
END $$;

-- name: 2
ALTER TABLE threads ADD COLUMN caller bigint, ADD COLUMN misfit text, ADD COLUMN tried_by text NOT NULL DEFAULT '';
CREATE INDEX threads_by_caller ON threads (caller) WHERE caller IS NOT NULL;
CREATE INDEX threads_set_aside ON threads (id) WHERE misfit IS NOT NULL;
ALTER TABLE cache ADD COLUMN node text NOT NULL DEFAULT '';
ALTER TABLE snapshots ADD COLUMN large bytea;
CREATE TABLE large_values (
    thread bigint, digest bytea, parts bytea NOT NULL, first_byte smallint NOT NULL, packed bytea NOT NULL,
    PRIMARY KEY (thread, digest)
);
ALTER TABLE threads ADD COLUMN user_id bytea, ADD COLUMN labels text, ADD COLUMN priority integer NOT NULL DEFAULT 0,
    ADD COLUMN addressed text NOT NULL DEFAULT '', ADD COLUMN queued bigint NOT NULL DEFAULT 0;
CREATE INDEX threads_with_queue ON threads (id) WHERE queued > 0;
CREATE TABLE tags (tag bytea, thread bigint, PRIMARY KEY (tag, thread));
CREATE INDEX tags_by_thread ON tags (thread);
CREATE TABLE memory (holder bytea, key bytea, value bytea NOT NULL, PRIMARY KEY (holder, key));
CREATE TABLE keyring (id bytea PRIMARY KEY, value bytea NOT NULL);
ALTER TABLE cache ADD COLUMN user_id bytea;
CREATE INDEX cache_by_user ON cache (user_id) WHERE user_id IS NOT NULL;

-- A failover can lose the last commits, and with them a claim or the records before this row. So the fence also
-- tests the owner's name and the row before. The wait for a lock is short, and the store tries again.
DROP FUNCTION append;
CREATE FUNCTION append(place bigint, data bytea, thread bigint, its_epoch bigint, its_owner text, previous bigint)
RETURNS SETOF boolean LANGUAGE plpgsql SET lock_timeout = '2s' AS $$
BEGIN
    PERFORM FROM ratoon.threads WHERE id = thread AND epoch = its_epoch AND owner = its_owner
        AND EXISTS (SELECT FROM ratoon.ledger WHERE id = previous) FOR SHARE;
    IF FOUND THEN
        INSERT INTO ratoon.ledger VALUES (place, data) ON CONFLICT DO NOTHING;
        RETURN NEXT true;
    END IF;
END $$;

-- The places that calls hold under a `max_concurrency`, or wait for, and the latest starts under a `rate_limit`.
CREATE TABLE places (
    owner text NOT NULL, id bigint PRIMARY KEY, node bigint NOT NULL, most bigint NOT NULL, above bigint[] NOT NULL,
    is_held boolean NOT NULL, lender bigint, number bigint GENERATED ALWAYS AS IDENTITY
);
CREATE TABLE starts (node bigint, number bigint, counts_until double precision NOT NULL, PRIMARY KEY (node, number));

CREATE FUNCTION reserve_start(its_node bigint, most bigint, period float8, soon float8) RETURNS float8
LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    own bigint;
    moment float8;
    wait float8;
BEGIN
    PERFORM pg_advisory_xact_lock(its_node);
    moment := extract(epoch FROM clock_timestamp());
    own := coalesce((SELECT number FROM ratoon.starts WHERE node = its_node ORDER BY number DESC LIMIT 1), 0) + 1;
    wait := greatest(0, (SELECT counts_until FROM ratoon.starts WHERE node = its_node AND number = own - most) - moment);
    IF wait <= soon THEN
        INSERT INTO ratoon.starts VALUES (its_node, own, moment + wait + period);
        DELETE FROM ratoon.starts WHERE node = its_node AND number = own - most;
    END IF;
    RETURN wait;
END $$;

-- procrastinate takes the job with the highest priority, and among equals the oldest. Each priority of ours is a band
-- of its priorities, from `top` down. A line is the jobs of one user in one workflow. A job goes one below the last
-- of its line or, if it is the first, one below the job that is next to run. So lines take turns.
-- `priority + 0` and the settings keep a plan that was made for an empty queue from reading a long one.
CREATE INDEX jobs_by_line ON procrastinate_jobs ((args ->> 'line'), (priority + 0)) WHERE status = 'todo';
CREATE FUNCTION job_priority(line text, top integer, bottom integer) RETURNS integer
LANGUAGE plpgsql STABLE SET enable_seqscan = off SET enable_sort = off AS $$
BEGIN
    RETURN coalesce(
        (
            SELECT priority - 1 FROM ratoon.procrastinate_jobs
            WHERE status = 'todo' AND args ->> 'line' = line AND priority + 0 BETWEEN bottom AND top
            ORDER BY priority + 0 LIMIT 1
        ), (
            SELECT greatest(priority - 1, bottom + 1) FROM ratoon.procrastinate_jobs
            WHERE status = 'todo' AND priority BETWEEN bottom AND top ORDER BY priority DESC LIMIT 1
        ), top
    );
END $$;

-- Which processes listen to which threads, and the tokens on their way to them. See relay.py.
CREATE TABLE listeners (name bytea, process text, expires timestamptz NOT NULL, PRIMARY KEY (name, process));
CREATE UNLOGGED TABLE tokens (
    name bytea, batch bytea, id bigint GENERATED ALWAYS AS IDENTITY, process text NOT NULL, sealed bytea NOT NULL,
    sent_at timestamptz NOT NULL DEFAULT now(), PRIMARY KEY (name, batch)
);

-- name: append
SELECT ratoon.append(?, ?, ?, ?, ?, ?)

-- name: add_records_at_once
INSERT INTO ratoon.ledger (id, records) SELECT * FROM unnest(%b::bigint[], %b::bytea[])

-- name: release_at_once
UPDATE ratoon.threads t SET owner = NULL FROM unnest(?::bigint[], ?::bigint[]) AS given (id, epoch)
WHERE t.id = given.id AND t.epoch = given.epoch

-- name: head_at_once
UPDATE ratoon.threads t SET status = h.status, turn = h.turn::bigint, questions = h.questions::bigint,
    tokens = h.tokens::bigint, wake_at = h.wake_at::float8, seen = h.seen::bigint, caller = h.caller::bigint,
    misfit = h.misfit, tried_by = h.tried_by, addressed = h.addressed, updated_at = h.updated_at::float8
FROM unnest(
    ?::text[], ?::text[], ?::text[], ?::text[], ?::text[], ?::text[], ?::text[], ?::text[], ?::text[], ?::text[], ?::text[],
    ?::text[]
) AS h (status, turn, questions, tokens, wake_at, seen, caller, misfit, tried_by, addressed, updated_at, id)
WHERE t.id = h.id::bigint

-- name: create_at_once
INSERT INTO ratoon.threads
(name, workflow, created_at, updated_at, status, turn, questions, tokens, seen, posted, owner, epoch)
SELECT given.name, given.workflow, ?, ?, 'running', 0, 0, 0, 0, 0, ?, 1
FROM unnest(%b::bytea[], ?::text[]) WITH ORDINALITY AS given (name, workflow, place)
WHERE NOT EXISTS (SELECT FROM ratoon.threads t WHERE t.name = given.name) ORDER BY given.place
ON CONFLICT (name) DO NOTHING RETURNING name, id, created_at, EXISTS (SELECT FROM ratoon.memory WHERE holder = '')

-- name: limit_waits
-- For the statements that follow in one pipeline. A setting of the session would stay behind on a pooler.
SELECT set_config('lock_timeout', '2s', true)

-- name: claim
UPDATE ratoon.threads SET owner = ?, epoch = ?, workflow = ?, job = NULL WHERE id = ?
RETURNING EXISTS (SELECT FROM ratoon.memory WHERE holder = ?)

-- name: lock_memory
-- A row that is not there yet cannot be locked.
SELECT pg_advisory_xact_lock(hashtextextended(encode(?, 'hex'), 0))

-- name: counts_as_running
-- The tests of `job` exclude nothing, but let the planner use the partial indexes. The concatenation keeps it from
-- reading every paused thread through the index on status.
id = ANY(ARRAY(
    SELECT id FROM ratoon.threads WHERE (job IS NULL OR job IS NOT NULL) AND wake_at <= ? AND status || '' = 'paused'
    UNION ALL
    SELECT id FROM ratoon.threads WHERE job IS NULL AND (status = 'running' OR (status = 'paused' AND posted > seen))
    UNION ALL
    SELECT id FROM ratoon.threads WHERE job IS NOT NULL AND (status = 'running' OR (status || '' = 'paused' AND posted > seen))
    UNION ALL
    SELECT id FROM ratoon.threads WHERE queued > 0 AND status || '' IN ('completed', 'cancelled')
))

-- name: begin
-- Everything is local to the transaction, for a pooler's sake. A frozen process must not keep its row locks.
-- The heartbeat waits for this transaction, which therefore waits only briefly for a lock, and is then tried again.
BEGIN ISOLATION LEVEL READ COMMITTED;
SET LOCAL search_path = ratoon;
SET LOCAL application_name = 'ratoon commit';
SET LOCAL lock_timeout = '{wait}s';
SET LOCAL idle_in_transaction_session_timeout = '{seconds}s';
INSERT INTO ratoon.owners VALUES ('{owner}', clock_timestamp() + interval '{seconds}s', {receipt})
ON CONFLICT (name) DO UPDATE SET receipt = excluded.receipt, expires = excluded.expires
WHERE owners.receipt < excluded.receipt
RETURNING EXISTS (SELECT FROM ratoon.listeners WHERE expires > now() AND process <> '{process}')

-- name: end_stalled
-- The server's idle timeout does not run if the client froze inside a request or a pipeline, whatever state it shows.
SELECT pg_terminate_backend(pid) FROM pg_stat_activity
WHERE application_name = 'ratoon commit' AND datname = current_database() AND usename = current_user
    AND state <> 'idle' AND wait_event_type = 'Client' AND state_change < clock_timestamp() - ? * interval '1s'

-- name: renew
INSERT INTO ratoon.owners VALUES (?, clock_timestamp() + ? * interval '1s', 0)
ON CONFLICT (name) DO UPDATE SET expires = excluded.expires
RETURNING EXISTS (SELECT FROM ratoon.listeners WHERE expires > now() AND process <> ?)

-- name: release_abandoned
-- If the claim was rolled back, its epoch may be another owner's by now.
UPDATE ratoon.threads SET owner = NULL WHERE id = ? AND epoch = ? AND owner = ?

-- name: expire
UPDATE ratoon.owners SET expires = clock_timestamp() WHERE name = ?

-- name: resign
DELETE FROM ratoon.owners WHERE name = ?

-- name: owners
SELECT name FROM ratoon.owners WHERE expires > clock_timestamp() AND name = coalesce(?, name)

-- name: forget_owners
DELETE FROM ratoon.owners WHERE expires < clock_timestamp() - interval '1 day'

-- name: listen
INSERT INTO ratoon.listeners AS l SELECT unnest(%b::bytea[]), %s, now() + %s * interval '1s'
ON CONFLICT (name, process) DO UPDATE SET expires = excluded.expires
RETURNING name, (SELECT coalesce(max(id), 0) FROM ratoon.tokens t WHERE t.name = l.name)

-- name: listened_to
SELECT DISTINCT name FROM ratoon.listeners WHERE name = ANY(%b) AND process <> %s AND expires > now()

-- name: add_tokens
-- The batch's random id makes it safe to repeat.
INSERT INTO ratoon.tokens (batch, process, name, sealed) SELECT %b, %s, * FROM unnest(%b::bytea[], %b::bytea[])
ON CONFLICT DO NOTHING

-- name: tokens
-- A thread has one sender at a time, so its rows appear in the order of their ids.
SELECT id, name, sealed FROM ratoon.tokens JOIN unnest(%b::bytea[], %s::bigint[]) AS fetched (name, last) USING (name)
WHERE id > last AND process <> %s ORDER BY id

-- name: forget_tokens
WITH expired AS (
    DELETE FROM ratoon.listeners WHERE (name, process) IN (
        SELECT name, process FROM ratoon.listeners WHERE expires < now() FOR UPDATE SKIP LOCKED
    )
)
DELETE FROM ratoon.tokens WHERE (name, batch) IN (
    SELECT name, batch FROM ratoon.tokens t
    WHERE sent_at < now() - interval '10s' OR NOT EXISTS (SELECT FROM ratoon.threads WHERE name = t.name)
    FOR UPDATE SKIP LOCKED
)

-- name: begin_limits
BEGIN ISOLATION LEVEL READ COMMITTED;
SET LOCAL application_name = 'ratoon commit';
SET LOCAL lock_timeout = '{wait}s';
SET LOCAL idle_in_transaction_session_timeout = '{seconds}s'

-- name: reserve_start
-- Waiting for the disk would cap the rate, and a crash of the server loses only the starts of its last moment.
SET LOCAL synchronous_commit = off;
SELECT ratoon.reserve_start({node}, {count}, '{period}', {within})

-- name: places
SELECT pg_advisory_xact_lock(hashtextextended('ratoon.places', 0));
DELETE FROM ratoon.places p WHERE owner <> '{owner}'
    AND NOT EXISTS (SELECT FROM ratoon.owners o WHERE o.name = p.owner AND o.expires > clock_timestamp());
SELECT owner = '{owner}', id, node, most, above, is_held, lender FROM ratoon.places ORDER BY number

-- name: put_place
INSERT INTO ratoon.places VALUES (%s, %s, %s, %s, %s::bigint[], %s, %s)
ON CONFLICT (id) DO UPDATE SET is_held = excluded.is_held, lender = excluded.lender

-- name: drop_places
DELETE FROM ratoon.places WHERE id = ANY(%s)

-- name: to_wake
SELECT id, name, workflow, line, bottom, ratoon.job_priority(line, priority * {band}, bottom)
FROM ratoon.threads t, LATERAL (
    SELECT to_hex(hashtextextended(concat(workflow, ' ', priority, ' ', encode(user_id, 'hex')), 0)) AS line,
        (priority - 1) * {band} + 1 AS bottom
) AS its
WHERE {which} AND job IS NULL AND turn > 0 AND misfit IS NULL
    AND (
        status = 'running'
        OR (status = 'paused' AND (posted > seen OR wake_at <= extract(epoch FROM clock_timestamp())))
        OR (status IN ('completed', 'cancelled') AND queued > 0)
    )
    AND NOT EXISTS (SELECT FROM ratoon.owners o WHERE o.name = t.owner AND o.expires > clock_timestamp())
LIMIT 1000 FOR UPDATE OF t SKIP LOCKED

-- name: candidates
workflow = ANY(?) AND id IN (
    SELECT id FROM ratoon.threads WHERE wake_at <= extract(epoch FROM now())::float8 AND job IS NULL
    UNION ALL
    SELECT id FROM ratoon.threads WHERE job IS NULL AND (status = 'running' OR (status = 'paused' AND posted > seen))
    UNION ALL
    SELECT id FROM ratoon.threads WHERE queued > 0 AND status || '' IN ('completed', 'cancelled')
)

-- name: untried
SELECT name, workflow FROM ratoon.threads
WHERE misfit IS NOT NULL AND workflow = ANY(?) AND position(? IN tried_by) = 0 ORDER BY id LIMIT ?

-- name: turns_of_calls
-- For each thread of a queued call, the row that holds its latest TURN record, and how many records follow that there.
SELECT t.id, l.records, l.id - (t.id << 32 | t.turn) FROM ratoon.threads t, LATERAL (
    SELECT * FROM ratoon.ledger WHERE id >= (t.id << 32 | t.turn) AND id < (t.id + 1) << 32 ORDER BY id LIMIT 1
) l
WHERE t.turn > 0 AND position('@' IN t.workflow) > 0

-- name: queued
UPDATE ratoon.threads SET job = ? WHERE id = ?

-- name: forget_jobs
-- A claim clears `job`. So a job that is gone, or began a lease ago, is not going to wake its thread.
UPDATE ratoon.threads t SET job = NULL WHERE id IN (
    SELECT id FROM ratoon.threads lost
    WHERE job IS NOT NULL AND NOT EXISTS (
        SELECT FROM ratoon.procrastinate_jobs j WHERE j.id = lost.job AND (j.status = 'todo' OR EXISTS (
            SELECT FROM ratoon.procrastinate_events e
            WHERE e.job_id = j.id AND e.at > clock_timestamp() - ? * interval '1s'
        ))
    )
    FOR UPDATE SKIP LOCKED
)
