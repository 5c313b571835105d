"""For tests of durable actors and keys."""


def state_file(state_dir):
    (path,) = state_dir.glob("trees/*/state.sqlite3")
    return path


def all_heard(probe):
    return [received.data for received in probe.received]
