"""What a box that starts from a prepared snapshot must answer."""

from boxwood import Message


class WasRestored(Message):
    """Answered with whether the actor has carried on from a snapshot, and so need not set itself up."""
