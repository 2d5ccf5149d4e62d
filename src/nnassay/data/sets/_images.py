"""Reads a folder of class folders of images, with or without train/ and test/ above them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from nnassay._errors import InputError, first_line
from nnassay.data.sets._files import check_size, entries
from nnassay.data.sets._set import DataSet, Part, checked

MAX_PIXELS = 4096 * 4096
_SUFFIXES = frozenset(".bmp .gif .jpeg .jpg .pgm .png .ppm .tif .tiff .webp".split())  # noqa: SIM905
# Pillow tries formats by content, and some of its others start outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP")
_TRAIN = ("train", "training")
_TEST = ("test", "testing", "val", "valid", "validation")


def read_images(root: Path, folders: Sequence[Path]) -> DataSet:
    """The images under a root whose folders are classes, or are splits that hold classes."""
    splits, notes = _splits(root, folders)
    classes = [folder.name for folder in entries(splits[0])[0]]
    strays: list[Path] = []
    listings = [_listing(split, classes, strays) for split in splits]
    if strays:
        notes.append(f"{len(strays):,} file(s) that are not images were not read, as {strays[0]}.")
    paths = [path for listing in listings for path, _ in listing]
    pixels = np.split(_pixels(root, paths), [len(listings[0])])
    parts = [
        Part(x, np.array([label for _, label in listing]), str(split), str(split))
        for split, listing, x in zip(splits, listings, pixels, strict=False)
    ]
    return checked(root.resolve().name, parts, classes, notes)


def _splits(root: Path, folders: Sequence[Path]) -> tuple[list[Path], list[str]]:
    """The folders that hold the training classes and the test classes, and a note on the rest."""
    # "train" is also a thing to classify, but then it holds images and no folders.
    named = {folder.name.casefold(): folder for folder in folders}
    train = [named[name] for name in _TRAIN if name in named and entries(named[name])[0]]
    if not train:
        if named.keys() <= {*_TRAIN, *_TEST}:
            raise InputError(f"{root} has no train/<class>/ folders. Give each class a folder.")
        return [root], []
    splits = train[:1] + [named[name] for name in _TEST if name in named][:1]
    unused = [folder.name for folder in folders if folder not in splits]
    return splits, [f"These folders of {root} were not read: {', '.join(unused)}."] * bool(unused)


def _listing(split: Path, classes: list[str], strays: list[Path]) -> list[tuple[Path, int]]:
    """Each image of a split with its label. Adds the files that are no images to `strays`."""
    labels = {name: label for label, name in enumerate(classes)}
    folders, loose = entries(split)
    if images := [path for path in loose if path.suffix.casefold() in _SUFFIXES]:
        raise InputError(f"{images[0]} is in no class folder. Move it into one, or remove it.")
    if not folders:
        raise InputError(f"{split} has no class folders. Add them, or remove the folder.")
    listing: list[tuple[Path, int]] = []
    for folder in folders:
        if folder.name not in labels:
            raise InputError(f"{folder} is no class of the training split. Rename or remove it.")
        found = len(listing)
        for path in _files_under(folder):
            if path.suffix.casefold() in _SUFFIXES:
                listing.append((path, labels[folder.name]))
            else:
                strays.append(path)
        if len(listing) == found:
            raise InputError(
                f"{folder} is a class with no image. Add some ({', '.join(sorted(_SUFFIXES))}), "
                "or remove the folder."
            )
    return listing


def _files_under(folder: Path) -> Iterator[Path]:
    folders, files = entries(folder)
    yield from files
    for inner in folders:
        yield from _files_under(inner)


def _pixels(root: Path, paths: Sequence[Path]) -> NDArray[np.uint8]:
    """The images as (n, channels, height, width), with one channel only if all are grey."""
    pixels: NDArray[np.uint8] = np.empty((0, 0, 0, 0), np.uint8)
    for number, path in enumerate(paths):
        image = _decoded(path)
        if number and image.shape[1:] != pixels.shape[2:]:
            raise InputError(
                f"{path} has {image.shape[2]} x {image.shape[1]} pixels, and {paths[0]} has "
                f"{pixels.shape[3]} x {pixels.shape[2]}. Resize the images to one size."
            )
        if len(image) > pixels.shape[1]:  # the first image, and the first one in colour
            check_size(root, (len(paths), *image.shape))
            wider = np.empty((len(paths), *image.shape), np.uint8)
            if number:
                wider[:number] = pixels[:number]
            pixels = wider
        pixels[number] = image
    return pixels


def _decoded(path: Path) -> NDArray[np.uint8]:
    with _reading(path), Image.open(path, formats=_FORMATS) as image:
        if image.width * image.height > MAX_PIXELS:
            raise InputError(f"{path} has over {MAX_PIXELS:,} pixels, the limit. Shrink it.")
        if image.mode[0] in "IF":
            raise InputError(f"{path} has over 8 bits a channel. Save such images as an .npz.")
        ImageOps.exif_transpose(image, in_place=True)
        mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
        array = np.asarray(image if image.mode == mode else image.convert(mode))
    return np.atleast_3d(array).transpose(2, 0, 1)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(
            f"{path} cannot be read as an image: {first_line(error)}. Replace or remove it."
        ) from None
