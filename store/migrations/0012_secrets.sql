CREATE TABLE secrets (
    tenant TEXT NOT NULL REFERENCES tenants,
    name TEXT NOT NULL,
    -- A nonce, then the value under AES-256-GCM. The key is outside the data folder, and so in no backup.
    encrypted BLOB NOT NULL,
    created_at TEXT NOT NULL,
    updated_at TEXT NOT NULL,
    PRIMARY KEY (tenant, name)
);
