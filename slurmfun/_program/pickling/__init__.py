"""Pickling values, classes and functions. No stored pickle names a module of this folder."""
