"""Telling a tenant's own server that work has finished."""
