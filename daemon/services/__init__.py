"""What the engine and the areas stand on: blobs, events, tenants, images and the gateway."""
