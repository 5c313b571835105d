"""What the host serves to a guest: its proxy, with the secrets, and its mounts."""
