#!/bin/bash
# dockerfile.sh CONTEXT TARGET OPTION...   builds with buildah, in a store of its own that it then removes.
set -eu
TMPDIR=$(mktemp -d "$TMPDIR/buildah.XXXXXX") # No other user may reach the image's setuid files.
remove=(rm -rf --one-file-system "$TMPDIR")
if [ "$EUID" != 0 ]; then # The files belong to the user's subordinate ids.
    remove=(buildah unshare "${remove[@]}")
fi
trap '"${remove[@]}"' EXIT
trap 'exit 1' INT TERM HUP PIPE
cd "$1"
target=$2
shift 2
buildah=(buildah --root "$TMPDIR/store" --runroot "$TMPDIR/run")
if unshare --mount true 2>/dev/null; then # A build that fails may leave its mounts.
    buildah=(unshare --mount "${buildah[@]}")
fi
# Chroot isolation needs neither a container runtime nor control groups. Only Docker's format has SHELL.
"${buildah[@]}" build --isolation chroot --network host --format docker --platform linux/amd64 \
    --iidfile "$TMPDIR/id" "$@" .
"${buildah[@]}" push --quiet "$(cat "$TMPDIR/id")" "$target"
