"""The OCI image and distribution formats: references, manifests and challenges."""
