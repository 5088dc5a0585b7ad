"""Turns at the threads and the event loop. The daemon and the worker both use them."""
