"""`nnassay cache`."""

from typing import Annotated

from typer import Option

from nnassay._errors import InputError


def cache(clear: Annotated[bool, Option("--clear", help="Delete every entry.")] = False) -> None:
    """Show or clear the cache of language models' activations.

    A graft fits its map on the activations of some built-in texts, and later runs reuse them.
    NNASSAY_CACHE names its folder, and NNASSAY_CACHE_GB its size limit; 0 turns it off.

    \b
    Example:
      nnassay cache --clear
    """
    from nnassay.report import counted
    from nnassay.runs import cache as stored

    try:
        if clear:
            stored.shrink(0)
        sizes = [path.stat().st_size for path in stored.entries()]
    except OSError as error:
        raise InputError(f"Cannot use {stored.folder()}: {error.strerror}.") from None
    print(
        f"{stored.folder()} holds {counted(len(sizes), 'file')}, "
        f"{sum(sizes) / 1e9:.2f} GB of {stored.limit() / 1e9:g}."
    )
