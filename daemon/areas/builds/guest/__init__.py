"""The programs that run inside the sandboxes of a build. Each stands alone on the standard library."""
