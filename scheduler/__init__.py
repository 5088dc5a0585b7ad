"""Shapes, queues, fair share and leases, as a pure state machine with time passed in."""
