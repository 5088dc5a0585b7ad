-- One row for each runtime digest, whoever names it. It is what a runner is provisioned from.
CREATE TABLE images (
    digest TEXT PRIMARY KEY,
    state TEXT NOT NULL CHECK (state IN ('registered', 'provisioning', 'available', 'provisioning_failed')),
    state_reason TEXT,
    -- The failure said nothing about the image, so naming it again tries again.
    transient INTEGER NOT NULL DEFAULT 0,
    size INTEGER NOT NULL
) WITHOUT ROWID;

-- The config and layers of each image that has not failed.
CREATE TABLE image_blobs (
    image TEXT NOT NULL REFERENCES images ON DELETE CASCADE,
    digest TEXT NOT NULL,
    size INTEGER NOT NULL,
    unpacked INTEGER NOT NULL DEFAULT 0,
    -- A registry gave it to a stranger, or it is built in. Only such a blob is shared without proof.
    public INTEGER NOT NULL DEFAULT 0,
    PRIMARY KEY (image, digest)
) WITHOUT ROWID;
CREATE INDEX image_blobs_by_digest ON image_blobs (digest);

-- A tenant reaches an image only through one of these, or through builtin_images.
CREATE TABLE image_references (
    id TEXT PRIMARY KEY,
    tenant TEXT NOT NULL REFERENCES tenants,
    name TEXT NOT NULL,
    -- The digest that the author pinned. It may be an index's.
    digest TEXT NOT NULL,
    image TEXT NOT NULL REFERENCES images,
    source TEXT NOT NULL CHECK (source IN ('registry', 'import', 'build')),
    created_at TEXT NOT NULL,
    used_at TEXT NOT NULL,
    UNIQUE (digest, name, tenant)
);
CREATE INDEX image_references_by_tenant ON image_references (tenant, id);
CREATE INDEX image_references_by_image ON image_references (image);

CREATE TABLE builtin_images (
    name TEXT NOT NULL,
    image TEXT NOT NULL REFERENCES images ON DELETE CASCADE,
    -- The state of the host that it was assembled from. NULL once a newer one has taken the name.
    stamp TEXT,
    created_at TEXT NOT NULL,
    PRIMARY KEY (name, image)
) WITHOUT ROWID;

-- The part of tenants.stored_bytes that is images.
CREATE TABLE image_charges (
    tenant TEXT PRIMARY KEY REFERENCES tenants,
    bytes INTEGER NOT NULL
) WITHOUT ROWID;
