-- The ids of runs and jobs that have events or blobs, but no row. There may be too many for one transaction.
CREATE TABLE leftovers (
    owner TEXT PRIMARY KEY,
    tenant TEXT NOT NULL REFERENCES tenants,
    -- 0 while the row is yet to be stored. 1 once it has been deleted, or never will be stored.
    due INTEGER NOT NULL
) WITHOUT ROWID;
CREATE INDEX leftovers_due ON leftovers (owner) WHERE due;
