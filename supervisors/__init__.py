"""Supervision trees: how they are declared, and how they run."""
