"""Raising the limit on open files, so that gloo has a descriptor for each rank."""

import os
import resource


def raise_limit_for(count: int) -> str | None:
    """Increase the soft limit, if needed, so that `count` more descriptors can be opened.

    Return None on success, or a message for the user if the hard limit is too low.
    """
    open_now = len(os.listdir("/dev/fd"))
    needed = open_now + count
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or needed <= soft:
        return None
    if hard != resource.RLIM_INFINITY and needed > hard:
        return f"A rank needs {needed} file descriptors, and may have {hard}. Raise ulimit -n."
    # Add all of `count` to the limit, so that the user's program keeps the room that it had.
    new_soft = max(needed, soft + count)
    if hard > 0:  # no hard limit is RLIM_INFINITY, which is -1 on Linux
        new_soft = min(new_soft, hard)
    resource.setrlimit(resource.RLIMIT_NOFILE, (new_soft, hard))
    return None
