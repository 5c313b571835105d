"""Protocol levels, which say what a guest understands.

A stored snapshot holds the guest code of the release that took it, and that code crashes on a frame or a field that
it does not know. So each snapshot and template records its guest's level, and each frame has a `level`: the lowest
that can read it. A released frame never changes. To tell a guest something new, add a frame with `level = LEVEL`,
and raise `LEVEL` first if the present one has been released.
"""

#: The level of every snapshot that records none.
FIRST_LEVEL = 1
#: The level of a guest that boots with this release.
LEVEL = 3
