"""The one path that all work takes: admit, queue, lease, attend, conclude. Jobs sit above it."""
