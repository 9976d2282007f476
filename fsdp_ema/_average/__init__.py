"""The engine that keeps one average."""
