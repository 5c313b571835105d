"""What the tests share. The modules that define boxes are imported in guests too, so they do without pytest."""
