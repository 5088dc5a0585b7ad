CREATE TABLE contracts (
    id TEXT PRIMARY KEY,
    tenant TEXT NOT NULL REFERENCES tenants,
    name TEXT NOT NULL,
    UNIQUE (tenant, name)
);

CREATE TABLE revisions (
    id TEXT PRIMARY KEY,
    tenant TEXT NOT NULL,
    contract TEXT NOT NULL REFERENCES contracts ON DELETE CASCADE,
    number INTEGER NOT NULL,
    hash TEXT NOT NULL,
    -- NULL if it has no sealed slot.
    seal TEXT REFERENCES seals,
    created_at TEXT NOT NULL,
    package TEXT NOT NULL,
    UNIQUE (contract, number)
);

CREATE TABLE implementations (
    id TEXT PRIMARY KEY,
    tenant TEXT NOT NULL,
    contract TEXT NOT NULL REFERENCES contracts ON DELETE CASCADE,
    revision TEXT NOT NULL,
    stage_key TEXT NOT NULL,
    version INTEGER NOT NULL,
    checker TEXT NOT NULL,
    runner TEXT NOT NULL,
    created_at TEXT NOT NULL,
    yanked_at TEXT,
    UNIQUE (contract, stage_key, version)
);
CREATE INDEX implementations_by_tenant ON implementations (tenant, id);
CREATE INDEX implementations_by_stage ON implementations (revision, stage_key);

-- Its id is its job's, which the contract holds, and whose result is the record.
CREATE TABLE conformances (
    id TEXT PRIMARY KEY,
    tenant TEXT NOT NULL,
    implementation TEXT NOT NULL REFERENCES implementations ON DELETE CASCADE
);
CREATE INDEX conformances_by_implementation ON conformances (implementation);

-- Its id is the subject of its token.
CREATE TABLE participants (
    id TEXT PRIMARY KEY,
    tenant TEXT NOT NULL,
    contract TEXT NOT NULL REFERENCES contracts ON DELETE CASCADE,
    name TEXT NOT NULL,
    token TEXT NOT NULL,
    max_submissions INTEGER NOT NULL,
    submissions INTEGER NOT NULL DEFAULT 0,
    uploads INTEGER NOT NULL DEFAULT 0,
    created_at TEXT NOT NULL,
    UNIQUE (contract, name)
);

-- Its id is its job's. Results and scores stay here after the job and its runs are collected.
CREATE TABLE verifications (
    id TEXT PRIMARY KEY,
    tenant TEXT NOT NULL,
    contract TEXT NOT NULL REFERENCES contracts ON DELETE CASCADE,
    revision TEXT NOT NULL,
    participant TEXT,
    state TEXT NOT NULL,
    result TEXT,
    score REAL,
    after_label_release INTEGER NOT NULL,
    created_at TEXT NOT NULL,
    submission TEXT NOT NULL
);
CREATE INDEX verifications_by_tenant ON verifications (tenant, id);
CREATE INDEX verifications_by_contract ON verifications (contract, id);
CREATE INDEX verifications_by_participant ON verifications (participant, id);

CREATE TABLE stages (
    verification TEXT NOT NULL REFERENCES verifications ON DELETE CASCADE,
    key TEXT NOT NULL,
    tenant TEXT NOT NULL,
    implementation TEXT,
    run TEXT,
    -- Of a stage that had a run, only the result and score: the rest is read from the run, under its seal.
    verdict TEXT,
    PRIMARY KEY (verification, key)
);
