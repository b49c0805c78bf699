"""The user's function, values and modules: how they are pickled, stored and loaded."""
