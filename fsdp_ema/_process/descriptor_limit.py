"""Raising the limit on open files, so that gloo has a descriptor for each rank."""

import os
import resource


def raise_limit_for(count: int) -> str | None:
    """Raise the soft limit so that `count` more descriptors fit. Else say why they do not."""
    needed = len(os.listdir("/dev/fd")) + count
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or needed <= soft:
        return None
    if hard != resource.RLIM_INFINITY and needed > hard:
        return f"A rank needs {needed} file descriptors, and may have {hard}. Raise ulimit -n."
    # The program keeps the room that it had.
    wanted = max(needed, soft + count)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, hard) if hard > 0 else wanted, hard))
    return None
