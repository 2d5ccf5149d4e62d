"""Each format gives back the arrays that were written, and each fault names its file."""

import gzip
import random
import struct
import zipfile
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image

from nnassay import InputError
from nnassay.data import data_set_of, load_data_set

RNG = np.random.default_rng(0)
X = RNG.integers(0, 256, (20, 3, 6, 5), dtype=np.uint8)
Y = np.repeat([0, 1], 10)


def write_images(root, x=X, y=Y, names=("cat", "dog")):
    for number, (image, label) in enumerate(zip(x, y, strict=True)):
        (root / names[label]).mkdir(parents=True, exist_ok=True)
        pixels = image.transpose(1, 2, 0).squeeze()
        Image.fromarray(pixels).save(root / names[label] / f"{number:02}.png")


def write_idx(path, array, shape=None):
    held = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *(shape or array.shape))
    held += array.astype(np.uint8).tobytes()
    path.write_bytes(gzip.compress(held) if path.suffix == ".gz" else held)


def write_deep_png(path):
    """Pillow cannot write colour with 16 bits a channel."""
    header = struct.pack(">IIBBBBB", 5, 6, 16, 2, 0, 0, 0)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(bytes(6 * 31)), b"IEND"]
    framed = [struct.pack(f">I{len(c)}sI", len(c) - 4, c, zlib.crc32(c)) for c in chunks]
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


def write_frames(path):
    first, second = (Image.new("L", (5, 6), ink) for ink in (0, 255))
    first.save(path, save_all=True, append_images=[second])


def assert_examples(examples, x=X, y=Y):
    np.testing.assert_array_equal(examples.x, x, strict=True)
    np.testing.assert_array_equal(examples.y, np.asarray(y, np.int64), strict=True)
    assert examples.x.flags.writeable and examples.x.flags.c_contiguous


def refused(source, *words):
    with pytest.raises(InputError) as caught:
        load_data_set(source)
    assert all(word in str(caught.value) for word in words), caught.value


def test_built_in_sets_leave_the_global_generators_alone():
    digits = load_data_set("Digits")
    before = random.getstate(), np.random.get_state()[1].tolist()
    signals = load_data_set("mnist1d")
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before
    assert digits.train.x.shape == (1797, 1, 8, 8) and len(digits.classes) == 10
    assert signals.train.x.shape == (4000, 40) and signals.test.x.shape == (1000, 40)


def test_a_fifth_of_each_class_is_held_out():
    y = np.repeat([0, 1, 2], [50, 11, 4])
    data = data_set_of((np.arange(65), y)).with_test()
    assert np.bincount(data.test.y).tolist() == [10, 2]
    assert sorted([*data.train.x, *data.test.x]) == list(range(65))
    assert (y[data.test.x] == data.test.y).all()
    assert data.with_test() is data and "held out" in data.notes[0]


def test_class_folders_with_litter(tmp_path):
    write_images(tmp_path / "pets", names=("bus", "train"))
    clean = load_data_set(tmp_path / "pets")
    for litter in (".DS_Store", "bus/._00.png", "bus/Thumbs.db", "bus/notes.txt", "README"):
        (tmp_path / "pets" / litter).write_text("x")
    (tmp_path / "pets/.ipynb_checkpoints").mkdir()
    (tmp_path / "__MACOSX").mkdir()
    data = load_data_set(tmp_path)
    assert_examples(data.train)
    assert (data.classes, data.test, data.digest) == (("bus", "train"), None, clean.digest)
    assert "notes.txt" in data.notes[0]


def test_splits_share_their_labels_and_channels(tmp_path):
    write_images(tmp_path / "Train", X[:, :1])
    assert_examples(load_data_set(tmp_path).train, X[:, :1])
    write_images(tmp_path / "test", X[15:], Y[15:])
    write_images(tmp_path / "val")
    data = load_data_set(tmp_path)
    assert_examples(data.train, X[:, [0, 0, 0]])
    assert_examples(data.test, X[15:], Y[15:])
    assert "val" in data.notes[0]


@pytest.mark.parametrize(
    ("name", "write", "cause"),
    [
        ("train/cat/bad.jpg", lambda path: path.write_text("<html>"), "cannot be read"),
        ("train/dog/big.png", Image.new("RGB", (7, 7)).save, "7 x 7"),
        ("train/dog/deep.png", Image.new("I;16", (5, 6)).save, "8 bits"),
        ("train/dog/huge.png", Image.new("1", (5000, 5000)).save, "limit"),
        ("train/dog/deep-colour.png", write_deep_png, "8 bits"),
        (
            "train/dog/deep.ppm",
            lambda path: path.write_bytes(b"P6 5 6 999 " + bytes(180)),
            "8 bits",
        ),
        ("train/dog/pages.tif", write_frames, "several pages"),
        ("train/dog/frames.gif", write_frames, "several pages"),
        ("train/dog/frames.png", write_frames, "several pages"),
        ("train/dog/bands.tif", Image.new("RGBX", (5, 6)).save, "more channels"),
        ("train/dog/white.png", Image.new("RGBA", (5, 6), (255, 255, 255, 99)).save, "vanish"),
        ("train/loose.png", Image.new("RGB", (5, 6)).save, "no class folder"),
        ("train/eel", lambda path: path.mkdir(), "no image"),
        ("test/eel", lambda path: path.mkdir(parents=True), "no class of the training"),
    ],
)
def test_a_bad_image_or_class_is_named(tmp_path, name, write, cause):
    write_images(tmp_path / "train")
    write(tmp_path / name)
    refused(tmp_path, name, cause)


@pytest.mark.parametrize("form", ["RGBA.png", "LA.png", "P.png", "P.gif", "L.png", "RGBA.tif"])
def test_transparent_images_are_put_on_white(tmp_path, form):
    """The ink and the hidden ground are both dark, so only the transparency holds the picture."""
    mode, ink = form.partition(".")[0], X[:2, 0] > 127
    for name, mask in zip(("cat", "dog"), ink, strict=True):
        (tmp_path / name).mkdir()
        image, options = Image.fromarray(np.uint8(~mask)), {"transparency": 1}
        if mode == "P":
            image.putpalette([0, 0, 0, 1, 1, 1])
        elif mode != "L":
            image, options = Image.new(mode, image.size), {}
            image.putalpha(Image.fromarray(np.uint8(mask * 255)))
        image.save(tmp_path / name / form, **options)
    data = load_data_set(tmp_path)
    assert (data.train.x == np.where(ink, 0, 255)[:, None]).all() and "white" in data.notes[0]


@pytest.mark.parametrize("suffix", ["bmp", "gif", "pgm", "png", "tif", "webp"])
def test_every_lossless_format_gives_its_pixels(tmp_path, suffix):
    for name, image in zip(("cat", "dog"), X[:2, 0], strict=True):
        (tmp_path / name).mkdir()
        Image.fromarray(image).save(tmp_path / name / f"0.{suffix}", lossless=True)
    assert (load_data_set(tmp_path).train.x == X[:2, :1]).all()


@pytest.mark.parametrize("suffix", ["png", "tif", "webp"])
def test_an_image_is_turned_as_its_tag_says(tmp_path, suffix):
    tags = Image.Exif()
    tags[ExifTags.Base.Orientation] = 6
    for name, image in zip(("cat", "dog"), X[:2, 0], strict=True):
        (tmp_path / name).mkdir()
        Image.fromarray(image).save(tmp_path / name / f"0.{suffix}", exif=tags, lossless=True)
    assert (load_data_set(tmp_path).train.x == np.rot90(X[:2, :1], -1, axes=(2, 3))).all()


def test_images_that_all_read_alike_are_named(tmp_path):
    """A plain BMP has a fourth byte to a pixel, and no transparency."""
    for name, opacity in zip(("cat", "dog"), X[:2, 0], strict=True):
        (tmp_path / name).mkdir()
        ink = Image.new("RGBA", (5, 6))
        ink.putalpha(Image.fromarray(opacity))
        ink.save(tmp_path / name / "0.bmp")
    assert "the same picture" in load_data_set(tmp_path).notes[0]


def test_a_late_colour_image_is_past_the_limit_before_any_is_decoded(tmp_path, monkeypatch):
    write_images(tmp_path, X[:, :1])
    Image.new("RGB", (5, 6)).save(tmp_path / "dog/99.png")
    for module in ("_set", "_images"):
        monkeypatch.setattr(f"nnassay.data.sets.{module}.MAX_BYTES", 21 * 30 * 2)
    monkeypatch.delattr("nnassay.data.sets._images._decoded")
    refused(tmp_path, "limits")


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_idx(tmp_path, suffix):
    images, labels = (tmp_path / f"t10k-{n}-ubyte{suffix}" for n in ("images-idx3", "labels-idx1"))
    write_idx(tmp_path / f"train-images.idx3-ubyte{suffix}", X[:, 0])
    write_idx(tmp_path / f"train-labels.idx1-ubyte{suffix}", Y)
    write_idx(images, X[:2, 1])
    refused(tmp_path, images.name, "no file of labels")
    write_idx(labels, np.array([1, 0]))
    data = load_data_set(tmp_path)
    assert_examples(data.train, X[:, :1])
    assert_examples(data.test, X[:2, 1:2], [1, 0])
    write_idx(labels, np.array([1, 2]))
    refused(tmp_path, labels.name, "example 1 has the label 2")
    write_idx(images, X[:2, 1], shape=(2**31, 28, 28))
    refused(tmp_path, images.name, "limits")
    write_idx(images, X[:2, 1], shape=(8000, 1024, 1024))
    refused(tmp_path, images.name, "too short")
    write_idx(images, X[:2, 1])
    images.write_bytes(images.read_bytes()[:-9])
    refused(tmp_path, images.name, "damaged")


def test_cifar_batches(tmp_path):
    x, y = RNG.integers(0, 256, (12, 3, 32, 32), dtype=np.uint8), np.arange(12) % 10
    records = [bytes([label]) + image.tobytes() for image, label in zip(x, y, strict=True)]
    (tmp_path / "data_batch_1").write_text("a pickle")
    refused(tmp_path, "binary version")
    for name, held in (("data_batch_1", records[:6]), ("data_batch_2", records[6:10])):
        (tmp_path / f"{name}.bin").write_bytes(b"".join(held))
    (tmp_path / "test_batch.bin").write_bytes(b"".join(records[10:]))
    data = load_data_set(tmp_path)
    assert_examples(data.train, x[:10], y[:10])
    assert_examples(data.test, x[10:], y[10:])
    (tmp_path / "data_batch_3.bin").write_bytes(b"\x0a" + records[0][1:])
    refused(tmp_path, "data_batch_3.bin", "label 10")
    (tmp_path / "data_batch_3.bin").write_bytes(records[0][:-1])
    refused(tmp_path, "data_batch_3.bin", "cut short")


@pytest.mark.parametrize(
    "arrays",
    [
        {"x": X, "y": Y},
        {"X_train": X.transpose(0, 2, 3, 1), "Y_train": Y[:, None].astype(np.uint8)},
        {"train_images": X, "train_labels": np.eye(2)[Y], "val_images": X},
        {"data": X, "target": Y.astype(float)},
    ],
)
def test_npz_as_people_save_it(tmp_path, arrays):
    np.savez_compressed(tmp_path / "set.npz", **arrays)
    assert_examples(load_data_set(tmp_path / "set.npz").train)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"x": X, "y": Y + 1}, "no example of class 0"),
        ({"x": X, "y": Y * 10**12}, "no example of class 1"),
        ({"x": X, "y": Y * 2 - 1}, "label -1"),
        ({"x": X, "y": Y * 0}, "one class"),
        ({"x": X, "y": Y / 3}, "class labels"),
        ({"x": X, "y": Y[1:]}, "one target for each"),
        ({"x": np.where(Y, np.nan, 0), "y": Y}, "example 10 holds NaN"),
        ({"x": X, "y": Y.astype(object)}, "plain numbers"),
        ({"x": X, "y": Y.astype(str)}, "must hold numbers"),
        ({"x": X, "y": Y, "x_test": X}, "both x_test and y_test"),
        ({"x": X, "y": Y, "x_test": X[:, :1], "y_test": Y}, "alike"),
        ({"arr_0": X, "arr_1": Y}, "arr_0"),
    ],
)
def test_a_bad_npz_is_named(tmp_path, arrays, cause):
    np.savez(tmp_path / "set.npz", **arrays)
    refused(tmp_path / "set.npz", "set.npz", cause)


def test_an_npz_past_the_limit_is_refused_from_its_header(tmp_path):
    header = {"descr": "<f8", "fortran_order": False, "shape": (10**6, 10**6)}
    with zipfile.ZipFile(tmp_path / "set.npz", "w") as archive:
        for name in ("x.npy", "y.npy"):
            with archive.open(name, "w") as file:
                np.lib.format.write_array_header_1_0(file, header)
    refused(tmp_path / "set.npz", "limits")


def test_real_targets_only_where_asked_for(tmp_path):
    np.savez(tmp_path / "set.npz", x=X, y=Y / 3)
    data = load_data_set(tmp_path / "set.npz", regression=True)
    assert data.classes == () and (data.train.y == Y[:, None] / 3).all()


def test_what_is_no_data_set(tmp_path):
    refused("cifar", "There is no data set", "digits")
    refused(tmp_path, "holds no data set")
    (tmp_path / "set.tar").write_text("x")
    refused(tmp_path / "set.tar", "unpacked")
