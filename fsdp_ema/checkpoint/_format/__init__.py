"""The files of a checkpoint: our manifest, DCP's metadata, and the bytes of each value."""
