"""The HTTP API: the route table, what surrounds each call, and the server."""
