import shutil
import sqlite3
from contextlib import closing

from pinfold.store import gateway
from pinfold.store.schema import MIGRATIONS, migrate
from pinfold.store.store import open_store


async def test_calls_that_the_release_recorded_still_count_against_budgets(tmp_path):
    (released := tmp_path / "migrations").mkdir()
    for script in MIGRATIONS.glob("000*.sql"):
        shutil.copy(script, released)
    migrate(tmp_path / "db", released)
    with closing(sqlite3.connect(tmp_path / "db")) as db, db:
        db.execute("INSERT INTO tenants (name, created_at) VALUES ('acme', '')")
        db.execute(
            "INSERT INTO model_calls VALUES ('c', 'acme', 's', 'r', 'openai-chat', '1', 200, 70, 7, 0)"
        )
    async with open_store(tmp_path / "db") as store:
        usage = await store.read(lambda db: gateway.usage_since(db, "acme", ""))
    assert (usage.calls, usage.input_tokens, usage.output_tokens, usage.charged_tokens) == (1, 70, 7, 77)
