-- What each day, in UTC, has added to a tenant's running totals. It is kept for as long as those.
CREATE TABLE usage_days (
    tenant TEXT NOT NULL REFERENCES tenants,
    day TEXT NOT NULL,
    runs INTEGER NOT NULL,
    cpu_seconds REAL NOT NULL,
    memory_mb_seconds REAL NOT NULL,
    PRIMARY KEY (tenant, day)
) WITHOUT ROWID;

-- It follows the totals, so it holds nothing that they leave out, such as a sealed stage's time.
CREATE TRIGGER tenant_used AFTER UPDATE OF runs, cpu_seconds, memory_mb_seconds ON tenants
WHEN (new.runs, new.cpu_seconds, new.memory_mb_seconds) != (old.runs, old.cpu_seconds, old.memory_mb_seconds)
BEGIN
    INSERT INTO usage_days VALUES (
        new.name, date('now'),
        new.runs - old.runs, new.cpu_seconds - old.cpu_seconds, new.memory_mb_seconds - old.memory_mb_seconds
    ) ON CONFLICT DO UPDATE SET
        runs = runs + excluded.runs,
        cpu_seconds = cpu_seconds + excluded.cpu_seconds,
        memory_mb_seconds = memory_mb_seconds + excluded.memory_mb_seconds;
END;
