-- Sessions that resume another. The two others may have been deleted, so they are no foreign keys.
CREATE TABLE resumptions (
    session TEXT PRIMARY KEY REFERENCES runs ON DELETE CASCADE,
    tenant TEXT NOT NULL REFERENCES tenants,
    resumed_from TEXT NOT NULL,
    -- The first session of the chain.
    conversation TEXT NOT NULL
);
CREATE INDEX resumptions_by_origin ON resumptions (resumed_from, session);
CREATE INDEX resumptions_by_conversation ON resumptions (conversation, session);
