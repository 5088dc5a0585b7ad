"""Workers on other hosts: enrolling them, the NATS server that they dial, and their routes."""
