"""Small helpers that any layer may use. They know nothing of models or averages."""
