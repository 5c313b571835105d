"""All that runs inside a box: its init, its control agent and its actor process."""

import boxwood

# The public names load on first use. A box must find them loaded: by then the template is frozen, and the user's
# modules may hide those of the standard library.
for _name in boxwood.__all__:
    getattr(boxwood, _name)
