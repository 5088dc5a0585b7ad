"""The OCI runtimes, behind one interface."""
