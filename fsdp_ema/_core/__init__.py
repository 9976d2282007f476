"""All that a training loop needs to keep an average. It touches no file, pickle or connection."""
