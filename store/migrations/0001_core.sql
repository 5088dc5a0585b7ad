-- Times are RFC 3339 text of fixed width. Ids start with their time, so they sort by age.

CREATE TABLE tenants (
    name TEXT PRIMARY KEY,
    weight REAL NOT NULL DEFAULT 1,
    -- A quota that is NULL follows the config.
    max_leases INTEGER,
    max_queued INTEGER,
    max_stored_mb INTEGER,
    requests_per_second REAL,
    disabled INTEGER NOT NULL DEFAULT 0,
    created_at TEXT NOT NULL,
    -- Running totals. They outlive the runs that they count.
    runs INTEGER NOT NULL DEFAULT 0,
    cpu_seconds REAL NOT NULL DEFAULT 0,
    memory_mb_seconds REAL NOT NULL DEFAULT 0,
    stored_bytes INTEGER NOT NULL DEFAULT 0
) WITHOUT ROWID;

CREATE TABLE tokens (
    id TEXT PRIMARY KEY,
    tenant TEXT NOT NULL REFERENCES tenants,
    hash TEXT NOT NULL UNIQUE,
    name TEXT NOT NULL,
    scopes TEXT NOT NULL,
    subject TEXT,
    created_at TEXT NOT NULL,
    expires_at TEXT,
    revoked_at TEXT
);
CREATE INDEX tokens_by_tenant ON tokens (tenant, id);

CREATE TABLE audit (
    id TEXT PRIMARY KEY,
    at TEXT NOT NULL,
    actor TEXT NOT NULL,
    action TEXT NOT NULL,
    target TEXT NOT NULL,
    detail TEXT NOT NULL
);

-- A row that names a seal is withheld until that seal is released.
CREATE TABLE seals (
    id TEXT PRIMARY KEY,
    tenant TEXT NOT NULL REFERENCES tenants,
    released_at TEXT
) WITHOUT ROWID;

-- Collection never takes a run, job or image whose id is `held`.
CREATE TABLE holds (
    held TEXT NOT NULL,
    holder TEXT NOT NULL,
    tenant TEXT NOT NULL REFERENCES tenants,
    PRIMARY KEY (held, holder, tenant)
) WITHOUT ROWID;
CREATE INDEX holds_by_holder ON holds (holder);

CREATE TABLE blobs (
    digest TEXT PRIMARY KEY,
    size INTEGER NOT NULL,
    -- NULL if the content is a file.
    content BLOB
);
CREATE INDEX blobs_in_files ON blobs (digest) WHERE content IS NULL;

CREATE TABLE blob_refs (
    digest TEXT NOT NULL REFERENCES blobs,
    tenant TEXT NOT NULL REFERENCES tenants,
    owner TEXT NOT NULL,
    seal TEXT REFERENCES seals,
    created_at TEXT NOT NULL,
    PRIMARY KEY (digest, tenant, owner)
) WITHOUT ROWID;
CREATE INDEX blob_refs_by_owner ON blob_refs (owner, created_at);

-- A tenant pays once for a blob, however many of its things refer to it.
CREATE TRIGGER charge_blob AFTER INSERT ON blob_refs
WHEN NOT EXISTS (SELECT 1 FROM blob_refs WHERE digest = NEW.digest AND tenant = NEW.tenant AND owner != NEW.owner)
BEGIN
    UPDATE tenants SET stored_bytes = stored_bytes + (SELECT size FROM blobs WHERE digest = NEW.digest)
    WHERE name = NEW.tenant;
END;

CREATE TRIGGER refund_blob AFTER DELETE ON blob_refs
WHEN NOT EXISTS (SELECT 1 FROM blob_refs WHERE digest = OLD.digest AND tenant = OLD.tenant)
BEGIN
    UPDATE tenants SET stored_bytes = stored_bytes - (SELECT size FROM blobs WHERE digest = OLD.digest)
    WHERE name = OLD.tenant;
    INSERT OR IGNORE INTO loose_blobs VALUES (OLD.digest);
END;

-- Blobs that lost a reference since the last collection, so that it need not read them all.
CREATE TABLE loose_blobs (digest TEXT PRIMARY KEY) WITHOUT ROWID;

CREATE TABLE jobs (
    id TEXT PRIMARY KEY,
    tenant TEXT NOT NULL REFERENCES tenants,
    workflow TEXT NOT NULL,
    subject TEXT,
    seal TEXT REFERENCES seals,
    cancelled INTEGER NOT NULL DEFAULT 0,
    created_at TEXT NOT NULL,
    finished_at TEXT,
    spec TEXT NOT NULL,
    result TEXT,
    error TEXT
);
CREATE INDEX jobs_by_tenant ON jobs (tenant, workflow, id);
CREATE INDEX jobs_by_age ON jobs (finished_at);

CREATE TABLE job_steps (
    job TEXT NOT NULL REFERENCES jobs ON DELETE CASCADE,
    step TEXT NOT NULL,
    value TEXT NOT NULL,
    PRIMARY KEY (job, step)
);

CREATE TABLE runs (
    id TEXT PRIMARY KEY,
    tenant TEXT NOT NULL REFERENCES tenants,
    kind TEXT NOT NULL,
    driver TEXT NOT NULL,
    state TEXT NOT NULL CHECK (state IN ('queued', 'running', 'finished')),
    job TEXT REFERENCES jobs,
    step TEXT,
    priority INTEGER NOT NULL,
    pool TEXT,
    image TEXT NOT NULL,
    runner TEXT NOT NULL,
    shape TEXT NOT NULL,
    timeout_seconds REAL,
    max_attempts INTEGER NOT NULL,
    seal TEXT REFERENCES seals,
    cancelled INTEGER NOT NULL DEFAULT 0,
    created_at TEXT NOT NULL,
    finished_at TEXT,
    -- Bytes of its spec and events that the tenant was charged for when it finished.
    charged INTEGER NOT NULL DEFAULT 0,
    -- The outcome, verdict and evidence, written once.
    report TEXT,
    spec TEXT NOT NULL
);
CREATE INDEX runs_by_tenant ON runs (tenant, id);
CREATE INDEX runs_by_kind ON runs (tenant, kind, id);
CREATE INDEX runs_unfinished ON runs (tenant, state, id) WHERE finished_at IS NULL;
CREATE INDEX runs_finished ON runs (tenant, id) WHERE finished_at IS NOT NULL;
CREATE INDEX runs_by_age ON runs (finished_at) WHERE finished_at IS NOT NULL AND job IS NULL;
CREATE UNIQUE INDEX runs_by_step ON runs (job, step) WHERE job IS NOT NULL;

CREATE TABLE attempts (
    run TEXT NOT NULL REFERENCES runs ON DELETE CASCADE,
    number INTEGER NOT NULL,
    id TEXT NOT NULL,
    leased_at TEXT NOT NULL,
    released_at TEXT,
    ending TEXT,
    PRIMARY KEY (run, number)
) WITHOUT ROWID;

CREATE TABLE leases (
    run TEXT PRIMARY KEY REFERENCES runs,
    attempt TEXT NOT NULL,
    pool TEXT NOT NULL,
    leased_at TEXT NOT NULL,
    expires_at TEXT NOT NULL
) WITHOUT ROWID;

CREATE TABLE events (
    stream TEXT NOT NULL,
    seq INTEGER NOT NULL,
    tenant TEXT NOT NULL,
    type TEXT NOT NULL,
    at TEXT NOT NULL,
    seal TEXT,
    final INTEGER NOT NULL,
    data TEXT NOT NULL,
    PRIMARY KEY (stream, seq)
);

CREATE TABLE idempotency (
    tenant TEXT NOT NULL REFERENCES tenants,
    subject TEXT NOT NULL,
    key TEXT NOT NULL,
    fingerprint TEXT NOT NULL,
    reply TEXT NOT NULL,
    created_at TEXT NOT NULL,
    PRIMARY KEY (tenant, subject, key)
);
CREATE INDEX idempotency_by_age ON idempotency (created_at);
