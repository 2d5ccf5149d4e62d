"""Reads a folder of class folders of images, with or without train/ and test/ above them."""

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from nnassay._errors import InputError
from nnassay.data._files import reading
from nnassay.data.sets._set import MAX_BYTES, DataSet, Part, check_size, checked

MAX_PIXELS = 4096 * 4096
_SUFFIXES = frozenset(".bmp .gif .jfif .jpeg .jpg .pbm .pgm .png .ppm .tif .tiff .webp".split())  # noqa: SIM905
# Pillow tries formats by content, and some of its others start outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP")
_GREY = ("1", "L", "LA")
_TRAIN = ("train", "training")
_TEST = ("test", "testing", "val", "valid", "validation")
_LITTER = frozenset({"__macosx", "thumbs.db", "desktop.ini", "@eadir"})
_BITS_PER_SAMPLE, _SAMPLES_PER_PIXEL = 258, 277  # TIFF's tags
_NEARLY_WHITE = 240


def entries(folder: Path) -> tuple[list[Path], list[Path]]:
    """A folder's folders and its files by name, without what file managers leave behind."""
    with os.scandir(folder) as found:
        seen = sorted(
            (entry.name, entry.is_dir())
            for entry in found
            if not entry.name.startswith(".") and entry.name.casefold() not in _LITTER
        )
    return (
        [folder / name for name, is_folder in seen if is_folder],
        [folder / name for name, is_folder in seen if not is_folder],
    )


def read_images(root: Path, folders: Sequence[Path]) -> DataSet:
    """The images under a root whose folders are classes, or are splits that hold classes."""
    splits, notes = _splits(root, folders)
    classes = [folder.name for folder in entries(splits[0])[0]]
    strays: list[Path] = []
    listings = [_listing(split, classes, strays) for split in splits]
    if strays:
        notes.append(f"{len(strays):,} file(s) that are not images were not read, as {strays[0]}.")
    paths = [path for listing in listings for path, _ in listing]
    _check_total(root, paths)
    stacked, transparent = _pixels(paths)
    if all(np.array_equal(image, stacked[0]) for image in stacked):
        notes.append(f"Every image reads as the same picture as {paths[0]}. Check that file.")
    if transparent:
        notes.append(f"{transparent:,} image(s) with transparency were put on a white ground.")
    pixels = np.split(stacked, [len(listings[0])])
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
    note = f"These folders of {root} were not read: {', '.join(unused)}."
    return splits, [note] if unused else []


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


def _check_total(root: Path, paths: Sequence[Path]) -> None:
    """Refuses too many pixels from the headers, though the first image in colour may come last."""
    for path in paths:
        with _opened(path) as image:
            shape = (len(paths), 1 if image.mode in _GREY else 3, image.height, image.width)
        check_size(root, shape)
        if 3 * len(paths) * image.height * image.width <= MAX_BYTES:
            return


def _pixels(paths: Sequence[Path]) -> tuple[NDArray[np.uint8], int]:
    """The images as (n, channels, height, width), and how many had transparency.

    They have one channel only if all are grey.
    """
    transparent = 0
    pixels: NDArray[np.uint8] = np.empty((0, 0, 0, 0), np.uint8)
    for number, path in enumerate(paths):
        image, was_transparent = _decoded(path)
        transparent += was_transparent
        if number and image.shape[1:] != pixels.shape[2:]:
            raise InputError(
                f"{path} has {image.shape[2]} x {image.shape[1]} pixels, and {paths[0]} has "
                f"{pixels.shape[3]} x {pixels.shape[2]}. Resize the images to one size."
            )
        if len(image) > pixels.shape[1]:  # the first image, and the first one in colour
            wider = np.empty((len(paths), *image.shape), np.uint8)
            if number:
                wider[:number] = pixels[:number]
            pixels = wider
        pixels[number] = image
    return pixels, transparent


def _decoded(path: Path) -> tuple[NDArray[np.uint8], bool]:
    """The image as a viewer shows it, and whether any of it was transparent."""
    with _opened(path) as image:
        _check_nothing_is_lost(path, image)
        ImageOps.exif_transpose(image, in_place=True)
        mode = "L" if image.mode in _GREY else "RGB"
        if image.has_transparency_data:
            array, transparent = _on_white(path, np.asarray(image.convert(f"{mode}A")))
        else:
            array, transparent = np.asarray(image.convert(mode)), False
    return np.atleast_3d(array).transpose(2, 0, 1), transparent


def _check_nothing_is_lost(path: Path, image: Any) -> None:
    """Pillow would keep the top 8 bits, the first page and the first bands, and say nothing."""
    tags = image.tag_v2 if image.format == "TIFF" else {}
    decoder, *_, arguments = (image.tile or [("", "")])[0]
    deep = (
        image.mode[0] in "IF"
        or max(tags.get(_BITS_PER_SAMPLE, [0])) > 8
        or (image.format == "PNG" and ";16" in arguments)
        or (decoder.startswith("ppm") and image.mode != "1" and arguments[-1] > 255)
    )
    if deep:
        fault = "over 8 bits a channel"
    elif tags.get(_SAMPLES_PER_PIXEL, 0) > len(image.getbands()):
        fault = "more channels than a picture has"
    # A phone's JPEG (MPO) keeps previews and depth maps behind the picture itself.
    elif image.format != "MPO" and getattr(image, "is_animated", False):
        fault = "several pages or frames"
    else:
        return
    raise InputError(f"{path} has {fault}. Convert it, or save such images as an .npz.")


def _on_white(path: Path, pixels: NDArray[np.uint8]) -> tuple[NDArray[np.uint8], bool]:
    colour, opacity = pixels[..., :-1], pixels[..., -1:] / 255
    if opacity.min() == 1:
        return colour, False
    dark = colour.min(axis=2, keepdims=True) < _NEARLY_WHITE
    if (opacity * dark).sum() < 0.05 * opacity.sum() or (np.ptp(colour) and not opacity.any()):
        raise InputError(
            f"{path} is white or invisible on a transparent ground, so it would vanish on white. "
            "Save it with a ground of its own."
        )
    return np.rint(colour * opacity + 255 * (1 - opacity)).astype(np.uint8), True


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    too_large = InputError(f"{path} has over {MAX_PIXELS:,} pixels, the limit. Shrink it.")
    # Given a path, Pillow maps an uncompressed TIFF into memory, which scrambles a turned one.
    with path.open("rb") as file, reading(path, "an image"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="PIL")  # of size, and of damaged tags
        try:
            image = Image.open(file, formats=_FORMATS)
        except Image.DecompressionBombError:
            raise too_large from None
        except UnidentifiedImageError:
            raise ValueError(f"it is none of {', '.join(_FORMATS)}") from None
        if image.width * image.height > MAX_PIXELS:
            raise too_large
        yield image
