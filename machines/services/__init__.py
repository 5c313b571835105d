"""What the host serves to a guest: its network, with the secrets, and its mounts."""
