"""The proxies through which a session reaches its model and its tools."""
