"""What each request does: one module for each part of E2B's protocol."""
