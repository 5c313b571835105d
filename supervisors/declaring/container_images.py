"""Tells which part of the argument of `Image.oci` is a path."""

import re


def split(reference: str) -> tuple[str, str, str]:
    """What is before the path, the path, and what is after it. A name in a registry has an empty path."""
    if local := re.fullmatch(r"((?:oci|oci-archive|docker-archive):)([^:]+)(.*)", reference):
        return local[1], local[2], local[3]
    if reference.startswith(("/", ".", "~")) or reference.endswith((".tar", ".tar.gz", ".tgz")):
        return "", reference, ""
    return reference, "", ""
