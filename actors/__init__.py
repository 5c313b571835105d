"""Actors as users see them, the same on the host and in a guest. `host` holds what runs them."""
