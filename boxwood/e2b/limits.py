"""The server's limits. docs/e2b.md states each one."""

KIB = 1024
MIB = 1024 * KIB

#: Running and paused together, so that a pause is never refused.
MAX_SANDBOXES = 1000
MAX_SNAPSHOTS = 1000
MAX_FORKS = 20
MAX_SECONDS = 100 * 366 * 24 * 3600

MAX_CONNECTIONS = 4096
#: Requests to sandboxes that are under way, streams included.
MAX_REQUESTS = 1024
MAX_REQUESTS_PER_SANDBOX = 128
MAX_COMMANDS_PER_SANDBOX = 256
MAX_WATCHERS_PER_SANDBOX = 32
MAX_CONTEXTS_PER_SANDBOX = 16

MAX_API_BODY_BYTES = 256 * KIB
MAX_MESSAGE_BYTES = 4 * MIB
MAX_FILES_PER_UPLOAD = 10_000
MAX_LISTED_ENTRIES = 100_000
#: How far a reader of a command's output may fall behind its quickest reader.
MAX_BACKLOG_BYTES = 4 * MIB
#: How long a request's body may stall.
MAX_STALL_SECONDS = 120
