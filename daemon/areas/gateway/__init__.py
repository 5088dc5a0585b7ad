"""Routes for the gateway's catalog and its record of calls."""
