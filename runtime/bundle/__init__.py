"""A bundle on disk: its manifest, hashes, engine records and migrations."""
