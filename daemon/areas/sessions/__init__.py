"""ACP sessions: the driver, the routes and the workspace."""
