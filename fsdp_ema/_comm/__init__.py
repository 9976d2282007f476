"""Talking between ranks on a gloo group of our own, and the reads of an average that need it."""
