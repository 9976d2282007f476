"""One average: its counters, its start, its stored form, and loading it."""
