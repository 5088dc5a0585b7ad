-- Workers on other hosts. A worker's NATS account is derived from its id, so a name that is used again is a new account.
CREATE TABLE workers (
    id TEXT PRIMARY KEY,
    name TEXT NOT NULL,
    -- A JSON list of names.
    pools TEXT NOT NULL,
    trusted INTEGER NOT NULL,
    draining INTEGER NOT NULL DEFAULT 0,
    -- The row of a removed worker stays until a server has stored its revocation.
    removed INTEGER NOT NULL DEFAULT 0,
    created_at TEXT NOT NULL,
    -- What it last said of itself, as JSON, for when it is away.
    contact TEXT
);
CREATE UNIQUE INDEX workers_by_name ON workers (name) WHERE NOT removed;
