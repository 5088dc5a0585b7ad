"""E2B's API, on a listener of its own. It translates calls onto kept sandboxes, and stores nothing."""
