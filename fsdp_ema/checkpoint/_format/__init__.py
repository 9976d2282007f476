"""The files of one checkpoint, and reading them: our manifest, DCP's metadata, and the data."""
