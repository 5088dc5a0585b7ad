-- A JSON array, for a command run that gave one. The spec has it too, but may be far too large to read for a list.
ALTER TABLE runs ADD COLUMN command TEXT;
-- As in the report. A seal withholds it.
ALTER TABLE runs ADD COLUMN ending TEXT;

DROP INDEX runs_by_tenant;
DROP INDEX runs_by_kind;
DROP INDEX runs_unfinished;
DROP INDEX runs_finished;

-- A damaged row must not stop the upgrade.
UPDATE runs SET
    command = CASE WHEN driver = 'command' AND json_valid(spec) THEN
        CASE json_type(spec, '$.command') WHEN 'array' THEN json_extract(spec, '$.command') END END,
    ending = CASE WHEN json_valid(report) THEN json_extract(report, '$.exit.ending') END;

-- Runs' ids have several prefixes, so they do not sort by age.
CREATE INDEX runs_by_tenant ON runs (tenant, created_at, id);
CREATE INDEX runs_by_kind ON runs (tenant, kind, created_at, id);
CREATE INDEX runs_unfinished ON runs (tenant, state, created_at, id) WHERE finished_at IS NULL;
CREATE INDEX runs_finished ON runs (tenant, created_at, id) WHERE finished_at IS NOT NULL;
CREATE INDEX runs_by_ending ON runs (tenant, ending, created_at, id, seal) WHERE ending IS NOT NULL;
CREATE INDEX runs_by_job ON runs (tenant, job, created_at, id) WHERE job IS NOT NULL;

CREATE TABLE run_labels (
    run TEXT NOT NULL REFERENCES runs ON DELETE CASCADE,
    key TEXT NOT NULL,
    value TEXT NOT NULL,
    -- The run's, so that one index gives a label's runs in order.
    tenant TEXT NOT NULL,
    created_at TEXT NOT NULL,
    PRIMARY KEY (run, key)
) WITHOUT ROWID;
CREATE INDEX run_labels_by_value ON run_labels (tenant, key, value, created_at, run);
