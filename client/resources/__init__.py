"""The routes of the HTTP API as typed methods, one module per resource."""
