"""What every other layer stands on: arguments, ranks, shards, storage and torch's internals."""
