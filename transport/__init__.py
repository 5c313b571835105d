"""The wire between host and guest: frames, their limits, and the links that carry them."""
