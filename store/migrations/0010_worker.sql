-- Which form of its driver's spec a run holds.
ALTER TABLE runs ADD COLUMN spec_version INTEGER NOT NULL DEFAULT 1;

-- The worker that was in use when the lease was granted. NULL for a lease from before there were workers.
ALTER TABLE leases ADD COLUMN worker TEXT;

-- What the next daemon needs to pick an attempt up. It is written with the events that it accounts for.
CREATE TABLE checkpoints (
    run TEXT NOT NULL REFERENCES leases ON DELETE CASCADE,
    key TEXT NOT NULL,
    value TEXT NOT NULL,
    PRIMARY KEY (run, key)
);

-- One row, which counts the daemon's starts. A worker serves only the latest.
CREATE TABLE epoch (number INTEGER NOT NULL);
INSERT INTO epoch VALUES (0);
