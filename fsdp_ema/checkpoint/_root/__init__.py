"""The root folder of a run: finding its checkpoints, committing one, and deleting old ones."""
