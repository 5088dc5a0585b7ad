"""E2B's wire, on a listener of its own. It translates onto kept sandboxes, and stores nothing."""
