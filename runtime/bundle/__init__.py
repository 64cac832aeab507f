"""A bundle on disk: its manifest, hashes and migrations."""
