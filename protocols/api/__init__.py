"""The models of the HTTP API, shared by the daemon and the client."""
