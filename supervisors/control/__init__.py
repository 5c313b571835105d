"""The control socket, through which the command line reaches a running system."""
