"""The sandboxes that the server keeps, and what runs in them. Nothing here reads a request."""
