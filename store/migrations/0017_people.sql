-- Work belongs to a person, and not to a token, so that a token can be replaced.
ALTER TABLE tokens ADD COLUMN person TEXT NOT NULL DEFAULT '';
ALTER TABLE tokens ADD COLUMN own_only INTEGER NOT NULL DEFAULT 0;
UPDATE tokens SET person = id;

-- Who opened it. NULL for earlier work, which no limited token sees.
ALTER TABLE runs ADD COLUMN token TEXT;
ALTER TABLE runs ADD COLUMN person TEXT;
ALTER TABLE jobs ADD COLUMN token TEXT;
ALTER TABLE jobs ADD COLUMN person TEXT;
ALTER TABLE sandboxes ADD COLUMN token TEXT;
ALTER TABLE sandboxes ADD COLUMN person TEXT;
-- A score outlives its job.
ALTER TABLE verifications ADD COLUMN person TEXT;
CREATE INDEX runs_by_person ON runs (tenant, person, created_at, id) WHERE person IS NOT NULL;
CREATE INDEX sandboxes_by_person ON sandboxes (tenant, person, id) WHERE person IS NOT NULL;
-- Outside a job, a run's step is the sandbox or the session that it serves.
CREATE INDEX runs_by_subject ON runs (step) WHERE step IS NOT NULL AND job IS NULL;

-- Set if a limited token made it. It then hears only of that person's work.
ALTER TABLE webhooks ADD COLUMN person TEXT;

-- In these two, the person is empty for what the whole tenant shares.
ALTER TABLE image_references ADD COLUMN person TEXT NOT NULL DEFAULT '';

ALTER TABLE secrets RENAME TO earlier_secrets;
CREATE TABLE secrets (
    tenant TEXT NOT NULL REFERENCES tenants,
    name TEXT NOT NULL,
    -- A nonce, then the value under AES-256-GCM. The key is outside the data folder, and so in no backup.
    encrypted BLOB NOT NULL,
    created_at TEXT NOT NULL,
    updated_at TEXT NOT NULL,
    person TEXT NOT NULL DEFAULT '',
    PRIMARY KEY (tenant, name, person)
);
INSERT INTO secrets SELECT *, '' FROM earlier_secrets;
DROP TABLE earlier_secrets;
