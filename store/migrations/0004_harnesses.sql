CREATE TABLE harness_releases (
    id TEXT PRIMARY KEY,
    tenant TEXT NOT NULL REFERENCES tenants,
    -- A hash of the contract, but for the image's name.
    fingerprint TEXT NOT NULL,
    document TEXT NOT NULL,
    UNIQUE (tenant, fingerprint)
);
CREATE INDEX harness_releases_by_tenant ON harness_releases (tenant, id);

CREATE TABLE harness_profiles (
    id TEXT PRIMARY KEY,
    tenant TEXT NOT NULL REFERENCES tenants,
    name TEXT NOT NULL,
    created_at TEXT NOT NULL,
    UNIQUE (tenant, name)
);

CREATE TABLE harness_revisions (
    profile TEXT NOT NULL REFERENCES harness_profiles ON DELETE CASCADE,
    version INTEGER NOT NULL,
    release TEXT NOT NULL REFERENCES harness_releases,
    driver TEXT NOT NULL,
    configuration TEXT NOT NULL,
    revised_at TEXT NOT NULL,
    -- The signed envelope of the last conformance passed. It outlives the job that issued it.
    evidence TEXT,
    PRIMARY KEY (profile, version)
);
CREATE INDEX harness_revisions_by_release ON harness_revisions (release);

CREATE TRIGGER releases_are_immutable BEFORE UPDATE ON harness_releases
BEGIN
    SELECT RAISE(ABORT, 'a release is immutable');
END;

CREATE TRIGGER revisions_are_immutable
BEFORE UPDATE OF profile, version, release, driver, configuration, revised_at ON harness_revisions
BEGIN
    SELECT RAISE(ABORT, 'a revision is immutable');
END;

CREATE TABLE agents (
    id TEXT PRIMARY KEY,
    tenant TEXT NOT NULL REFERENCES tenants,
    name TEXT NOT NULL,
    profile TEXT NOT NULL REFERENCES harness_profiles,
    document TEXT NOT NULL,
    UNIQUE (tenant, name)
);
CREATE INDEX agents_by_profile ON agents (profile);
