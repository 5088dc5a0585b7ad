"""`pinfold webhook`."""

from functools import partial
from typing import Annotated

import typer

from pinfold.cli import terminal
from pinfold.cli.terminal import Json, Limit, moment
from pinfold.client import Client
from pinfold.protocols.api.webhooks import Topic

app = typer.Typer()


@app.command()
def create(
    url: str,
    topic: Annotated[
        list[Topic] | None, typer.Option(help="A topic to receive. By default, all topics.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Add a webhook, and show its secret once."""
    with Client() as client:
        made = client.webhooks.create({"url": url, "topics": topic or list(Topic)})
    terminal.show(made, as_json, id=made.id, url=made.url, secret=made.secret)


@app.command("list")
def list_webhooks(limit: Limit = 50, as_json: Json = False) -> None:
    """List webhooks."""
    with Client() as client:
        terminal.print_list(
            client.webhooks.list,
            limit,
            as_json,
            id=lambda w: w.id,
            topics=lambda w: ",".join(w.topics),
            url=lambda w: w.url,
        )


@app.command()
def delete(webhook: str, as_json: Json = False) -> None:
    """Delete a webhook."""
    with Client() as client:
        gone = client.webhooks.delete(webhook)
    terminal.show(gone, as_json, deleted=gone.id)


@app.command()
def deliveries(webhook: str, limit: Limit = 50, as_json: Json = False) -> None:
    """List a webhook's deliveries, and whether each succeeded."""
    with Client() as client:
        terminal.print_list(
            partial(client.webhooks.deliveries, webhook),
            limit,
            as_json,
            subject=lambda d: d.subject,
            tries=lambda d: d.tries,
            delivered=lambda d: moment(d.delivered_at),
            next_try=lambda d: moment(d.due_at),
            error=lambda d: d.error,
        )
