"""All that runs inside a box: its init, its control agent and its actor process."""
