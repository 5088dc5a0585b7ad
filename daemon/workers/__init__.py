"""The daemon's side of the seam: the client of a worker, and the life of the one on this host."""
