"""Boxwood, its peers and its floor. Each public function runs in a process of its own, and gives samples."""
