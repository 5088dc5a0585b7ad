"""Who belongs to a fleet: its keys, its join tokens, and the configuration of its NATS servers."""
