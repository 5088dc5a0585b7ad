"""Images for tenants: naming, pulling, importing and collecting them."""
