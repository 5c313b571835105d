"""Every limit that both ends of a link must agree on. docs/messages.md lists them for users."""

MIB = 1024 * 1024

# One encoded message, reply, event or checkpoint: 64 MiB of data with room for its wrapping.
MAX_PAYLOAD_BYTES = 65 * MIB
MAX_MAILBOX_FRAME_BYTES = MAX_PAYLOAD_BYTES + MIB
# From this size on, a payload is worth the trouble of not being copied, or kept longer than it is needed.
LARGE_BYTES = MIB
MAX_CONTROL_FRAME_BYTES = 256 * 1024

# An actor's name, a topic or a pattern.
MAX_NAME_CHARS = 255
# An error's text or a traceback.
MAX_TEXT_CHARS = 32_000
# Requests that one box may have waiting for the host's answer.
MAX_OPEN_CALLS = 1_000
# Values in one payload from a box. See census.py.
MAX_VALUES = 1_000_000
# A generator is not resumed while so many of its items, or so many bytes of them, are unread on the host.
STREAM_WINDOW_ITEMS = 256
STREAM_WINDOW_BYTES = MIB // 2
