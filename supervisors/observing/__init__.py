"""What a running tree tells the outside about itself: usage, metrics and spans."""
