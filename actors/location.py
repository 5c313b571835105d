"""Whether this process is a box."""

in_box = False
