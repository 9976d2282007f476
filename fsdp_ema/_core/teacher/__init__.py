"""The module given as `target=`, which is kept equal to the average."""
