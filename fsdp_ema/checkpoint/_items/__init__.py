"""Saving and loading each kind of value in a state: models, optimizers, averages and the rest."""
