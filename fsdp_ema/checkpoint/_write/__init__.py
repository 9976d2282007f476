"""Writing the files of one checkpoint, with all ranks."""
