"""The daemon: configuration, HTTP API, and one driver per kind of work."""
