"""The daemon itself over HTTP: health, status, metrics, backup and retention."""
