"""The worker: the process that owns sandboxes."""
