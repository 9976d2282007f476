"""Process-wide state that the outer layers use: the log, file descriptors and random generators."""
