"""The commands that run and watch a daemon, and manage its tenants."""
