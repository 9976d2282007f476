"""`latest`: finding the complete checkpoint that was saved last."""

from .._base import arguments
from .._base.arguments import StrPath
from .._base.locations import Location
from .._base.messages import cause
from ..errors import EMAError
from ._root.catalog import open_root


def latest(root: StrPath, *, tag: str | None = None) -> Location | None:
    """Find the complete checkpoint that was saved last. It does not communicate.

    This checks that the files are there, and warns of each checkpoint that it passes over.
    `resume` checks more: the files' bytes, and that the values are finite.

    Args:
        root: The folder or URL that `save` was given.
        tag: Look only at checkpoints that were saved with this tag.

    Returns:
        The checkpoint's `Path` or URL. None if `save` has written none there, or none with `tag`.

    Raises:
        ValueError: An argument is bad, or `root` is itself a checkpoint.
        EMAError: `root` cannot be listed, or has a checkpoint of a newer format; a checkpoint that
            may be the newest cannot be read; or some are damaged, and no complete one is found.
    """
    if tag is not None and not isinstance(tag, str):
        raise ValueError(f"tag must be one string, not {tag!r}.")
    catalog = open_root(arguments.path("root", root))
    damages = list(catalog.damaged)
    newest = None
    try:
        for candidate in reversed(catalog.saved):
            if tag is not None and tag not in candidate.tags:
                continue
            damage = candidate.find_damage()
            if not damage:
                newest = candidate
                break
            damages.append(damage)
        # Another tool's checkpoints have no tags, so a search by tag passes over none of them.
        foreign_folders = [] if tag else catalog.foreign_folders(newest.step if newest else None)
    except OSError as error:
        raise EMAError(
            f"Could not read the checkpoints in {catalog.root}: {cause(error)}"
        ) from error

    # A later checkpoint that cannot be read may be undamaged, so it must not be passed over.
    catalog.require_readable_after(newest.step if newest else -1)
    if damages and not newest and tag is not None:
        # The checkpoints without the tag may be sound, so the advice below would be harmful.
        raise EMAError(
            f"No complete checkpoint in {catalog.root} has the tag {tag!r}, but a damaged one may "
            f"have it. Repair that one, or move it away. {damages[0]}"
        )
    if damages and not newest:
        raise EMAError(
            f"Every checkpoint in {catalog.root} is damaged; to start afresh, move them away. "
            f"{damages[0]}"
        )
    path = newest.path if newest else None
    notes = [catalog.foreign_folder_note(foreign_folders)] if foreign_folders else []
    catalog.warn_of_passed_over(f"Using {path}", [*damages, *notes])
    return path
