-- A call is written as it starts and again as it ends, so one that a crash cuts short is still on record.

CREATE TABLE model_calls (
    id TEXT PRIMARY KEY,
    tenant TEXT NOT NULL REFERENCES tenants,
    session TEXT NOT NULL,
    route TEXT NOT NULL,
    dialect TEXT NOT NULL,
    started_at TEXT NOT NULL,
    status INTEGER,
    input_tokens INTEGER NOT NULL,
    output_tokens INTEGER NOT NULL,
    estimated INTEGER NOT NULL
);
CREATE INDEX model_calls_by_tenant ON model_calls (tenant, id);
CREATE INDEX model_calls_by_session ON model_calls (tenant, session, id);
CREATE INDEX model_calls_by_age ON model_calls (started_at);

CREATE TABLE tool_calls (
    id TEXT PRIMARY KEY,
    tenant TEXT NOT NULL REFERENCES tenants,
    session TEXT NOT NULL,
    server TEXT,
    tool TEXT NOT NULL,
    arguments_digest TEXT NOT NULL,
    started_at TEXT NOT NULL,
    outcome TEXT NOT NULL
);
CREATE INDEX tool_calls_by_tenant ON tool_calls (tenant, id);
CREATE INDEX tool_calls_by_session ON tool_calls (tenant, session, id);
CREATE INDEX tool_calls_by_age ON tool_calls (started_at);
