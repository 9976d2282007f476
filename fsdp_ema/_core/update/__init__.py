"""The arithmetic of one update, and the plan that gives each tensor its kernel."""
