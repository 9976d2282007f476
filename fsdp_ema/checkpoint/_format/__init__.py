"""The files of one checkpoint: our manifest, and DCP's metadata and data files."""
