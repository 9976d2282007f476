"""How each kind of value in a state is saved and loaded."""
