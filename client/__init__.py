"""Pinfold runs untrusted code for many tenants on one Linux host."""
