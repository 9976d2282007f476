"""Files on a disk or in an object store, and reading pickles from them safely."""
