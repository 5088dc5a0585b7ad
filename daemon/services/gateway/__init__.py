"""The doors through which a session reaches its model and its tools."""
