import asyncio
import threading

import aiosqlite

from pinfold.store.sqlite_thread import run_on_thread


def test_functions_run_in_order_on_the_thread_that_aiosqlite_queries_on():
    ran = []

    async def use():
        async with aiosqlite.connect(":memory:") as connection:
            await connection.create_function("thread", 0, lambda: str(threading.get_ident()))
            for number in range(3):
                run_on_thread(connection, lambda n=number: ran.append((n, str(threading.get_ident()))))
            [(thread,)] = await asyncio.wait_for(connection.execute_fetchall("SELECT thread()"), 60)
            return thread

    thread = asyncio.run(use())
    assert ran == [(0, thread), (1, thread), (2, thread)]
