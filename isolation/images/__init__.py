"""Images on disk: packed in the data folder, unpacked in the cache."""
