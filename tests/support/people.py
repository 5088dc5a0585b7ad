"""Colleagues: people of one tenant, whose tokens are limited to their own work."""


def colleague(daemon, client, person, **more):
    """A client with a new token, in the tenant of `client`."""
    request = {"tenant": client.tokens.identity().tenant.name, "person": person, "own_only": True, **more}
    return daemon.client(daemon.client().tokens.create(request).token)
