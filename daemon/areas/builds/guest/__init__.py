"""The programs that run inside the sandboxes of a build. Each needs only the standard library."""
