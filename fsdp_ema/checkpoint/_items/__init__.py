"""The kinds of value that a state can hold. Each saves and loads itself."""
