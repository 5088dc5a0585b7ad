"""The SQLite schema, its queries, and content-addressed blobs."""
