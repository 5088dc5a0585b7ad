-- Kept sandboxes. Each leased stretch of one's life is a run, whose step is the sandbox's id.
CREATE TABLE sandboxes (
    id TEXT PRIMARY KEY,
    tenant TEXT NOT NULL REFERENCES tenants,
    -- An active one has an unfinished run.
    state TEXT NOT NULL CHECK (state IN ('active', 'paused', 'ended')),
    -- Why it is not active, or why it is being stopped.
    reason TEXT,
    detail TEXT,
    -- The run is deleted before the sandbox may be, so this is no foreign key.
    run TEXT NOT NULL,
    spec TEXT NOT NULL,
    labels TEXT NOT NULL,
    idle_seconds REAL NOT NULL,
    -- The blob of its files at the last pause.
    saved TEXT,
    saved_bytes INTEGER NOT NULL DEFAULT 0,
    created_at TEXT NOT NULL,
    changed_at TEXT NOT NULL,
    expires_at TEXT
);
CREATE INDEX sandboxes_by_tenant ON sandboxes (tenant, id);
CREATE INDEX sandboxes_by_expiry ON sandboxes (expires_at) WHERE expires_at IS NOT NULL;
CREATE INDEX sandboxes_by_change ON sandboxes (state, changed_at);
