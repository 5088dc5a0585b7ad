"""Routes for images."""
