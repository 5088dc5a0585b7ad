-- Until now `worker` was the id of the one worker's process. It is now the worker's name.
ALTER TABLE leases RENAME COLUMN worker TO worker_process;
ALTER TABLE leases ADD COLUMN worker TEXT NOT NULL DEFAULT 'local';
ALTER TABLE attempts ADD COLUMN worker TEXT NOT NULL DEFAULT 'local';

-- Where a run may go. `worker` has something that it needs, and is preferred, or if `pinned` waited for.
ALTER TABLE runs ADD COLUMN needs_trust INTEGER NOT NULL DEFAULT 0;
ALTER TABLE runs ADD COLUMN worker TEXT;
ALTER TABLE runs ADD COLUMN pinned INTEGER NOT NULL DEFAULT 0;

-- Older runs do not say whether they use a secret, so all that might are taken to.
UPDATE runs SET needs_trust = 1
WHERE finished_at IS NULL AND (seal IS NOT NULL OR kind IN ('build', 'sandbox', 'session'));
