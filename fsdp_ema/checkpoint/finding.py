"""`latest`: finding the complete checkpoint that was saved last."""

from .._base import arguments
from .._base.arguments import StrPath
from .._base.locations import Location
from .._base.messages import cause
from ..errors import EMAError
from ._root.catalog import open_root


def latest(root: StrPath, *, tag: str | None = None) -> Location | None:
    """Find the complete checkpoint that was saved last. It does not communicate.

    It checks that the files are there, and warns of each later checkpoint that it passes over.
    `resume` also checks their bytes, and passes over values that are not finite.

    Args:
        root: The folder or URL that `save` was given.
        tag: Look only at checkpoints that were saved with this tag.

    Returns:
        Its `Path` or URL, or None if there is none yet.

    Raises:
        ValueError: `root` is itself a checkpoint.
        EMAError: `root` cannot be listed, or has only damaged checkpoints or a newer format.
    """
    if tag is not None and not isinstance(tag, str):
        raise ValueError(f"tag must be one string, not {tag!r}.")
    catalog = open_root(arguments.path("root", root))
    damages, found = list(catalog.damaged), None
    try:
        for each in reversed([each for each in catalog.saved if tag is None or tag in each.tags]):
            if not (damage := each.damage()):
                found = each
                break
            damages.append(damage)
        foreign_folders = [] if tag else catalog.foreign_folders(found and found.step)
    except OSError as error:
        raise EMAError(
            f"Could not read the checkpoints in {catalog.root}: {cause(error)}"
        ) from error
    catalog.require_none_denied_after(found.step if found else -1)
    if damages and not found:
        raise EMAError(
            f"Every checkpoint in {catalog.root} is damaged; to start afresh, move them away. "
            f"{damages[0]}"
        )
    notes = [catalog.foreign_folder_note(foreign_folders)] if foreign_folders else []
    catalog.warn_of_passed_over(f"Using {found and found.path}", [*damages, *notes])
    return found.path if found else None
