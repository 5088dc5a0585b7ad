-- Only its tenant's login opened it, so it shows nobody else that the image is public.
ALTER TABLE image_references ADD COLUMN login INTEGER NOT NULL DEFAULT 0;

-- What NAME:TAG means to a tenant. While a pull is unsettled, or has failed, the older meaning is here too.
CREATE TABLE image_names (
    id INTEGER PRIMARY KEY,
    tenant TEXT NOT NULL,
    name TEXT NOT NULL,
    tag TEXT NOT NULL,
    reference TEXT NOT NULL REFERENCES image_references ON UPDATE CASCADE ON DELETE CASCADE,
    UNIQUE (tenant, name, tag, reference)
);
CREATE INDEX image_names_by_reference ON image_names (reference);
