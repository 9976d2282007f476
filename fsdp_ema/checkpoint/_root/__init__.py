"""The folder that holds a run's checkpoints: listing, committing and pruning them."""
