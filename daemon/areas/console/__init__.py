"""The console: static files that use the same API, and the same token, as any client."""
