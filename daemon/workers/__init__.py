"""The daemon's clients of its workers, and the management of the worker on this host."""
