"""Safe writing: a file appears whole or not at all, with its checksum, and one process writes."""

import errno
import hashlib
import os
import re
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from filelock import FileLock, SoftFileLock, Timeout
from safetensors import SafetensorError

from nnassay._errors import InputError, RunError, first_line

CHECKSUMS = "nnassay.sha256"
LOCK, SOFT_LOCK = ".lock", ".lock.soft"

# A listed file may be deleted, so no name that leads out of the folder is read.
_LINE = re.compile(
    r"^([0-9a-f]{64})  (manifest\.json|claims\.json|findings\.json|report\.html|references\.bib"
    r"|(?:evidence|artifacts|tables|figures|\.scratch)/[^/\\\n\0]+)\n",
    re.MULTILINE,
)
# What a network or FUSE mount answers to a call that it lacks.
_UNSUPPORTED = (errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP)


def expanded(path: str | os.PathLike[str]) -> Path:
    """The path with `~` as the home folder. As in a shell, an unknown `~name` stays as it is."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def write_whole(target: Path, fill: Callable[[Path], object]) -> None:
    """Fills a dot-file, which readers pass over, and renames it into place."""
    part = target.with_name(f".{target.name}.part")
    try:
        target.parent.mkdir(exist_ok=True)
        part.unlink(missing_ok=True)
        part.touch()
        usual = stat.S_IMODE(part.stat().st_mode)
        fill(part)
        # safetensors puts a file of its own there, which only its owner can read.
        with suppress(OSError):
            part.chmod(usual)
        _flush(part)
        part.replace(target)
    except (OSError, SafetensorError) as error:
        with suppress(OSError):
            part.unlink()
        raise cannot_write(target, error) from None


def _flush(path: Path) -> None:
    with path.open("r+b") as written:
        try:
            os.fsync(written.fileno())
        except OSError as error:
            if error.errno not in (errno.EINVAL, *_UNSUPPORTED):
                raise


def cannot_write(target: Path, error: Exception) -> RunError:
    full = getattr(error, "errno", None) not in (
        errno.EACCES,
        errno.EPERM,
        errno.EISDIR,
        errno.EROFS,
    )
    return RunError(
        f"Cannot write {target}: {first_line(error)}. {'Make room' if full else 'Mend that'} and "
        "run the same command again; finished jobs are kept."
    )


def sha256_of(path: Path) -> str | None:
    """None if the file cannot be read."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return None


@dataclass
class Checksums:
    """The SHA-256 of each file that a run wrote, in the format of `sha256sum`.

    A line is appended before its file is renamed into place, so whenever a process is killed, each
    finished file has its line. A name's last line counts.

    Attributes:
        run: The `Manifest.identity` of the run that the files belong to.
        files: By their paths within the folder.
    """

    folder: Path
    run: str = ""
    files: dict[str, str] = field(default_factory=dict)
    _appendable: bool = False

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        try:
            text = (folder / CHECKSUMS).read_text(encoding="utf-8", errors="replace")
        except OSError:
            return None
        run = text.partition("\n")[0].removeprefix("# run ")
        return cls(folder, run, {name: checksum for checksum, name in _LINE.findall(text)})

    def is_intact(self, name: str) -> bool:
        return name in self.files and sha256_of(self.folder / name) == self.files[name]

    def write_file(self, name: str, fill: Callable[[Path], object]) -> None:
        def fill_and_record(part: Path) -> None:
            fill(part)
            self.files[name] = sha256_of(part) or ""
            with (self.folder / CHECKSUMS).open("ab") as lines:
                lines.write(f"{self.files[name]}  {name}\n".encode())

        # An earlier process may have stopped in the middle of a line.
        if not self._appendable:
            self.save()
        write_whole(self.folder / name, fill_and_record)

    def save(self) -> None:
        """Writes the list afresh, sorted, with each name once."""
        lines = (f"{checksum}  {name}\n" for name, checksum in sorted(self.files.items()))
        content = "".join([f"# run {self.run}\n", *lines]).encode()
        write_whole(self.folder / CHECKSUMS, lambda path: path.write_bytes(content))
        self._appendable = True


@contextmanager
def locked(folder: Path, *, wait: bool = False) -> Iterator[None]:
    """Keeps other writers out of the folder, which is made if need be.

    The system frees the lock when a process dies. A mount that has no locks gets a marker file.
    """
    timeout = -1 if wait else 0
    try:
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(folder / LOCK).acquire(timeout=timeout)
        except (OSError, NotImplementedError) as error:
            if isinstance(error, OSError) and error.errno not in (errno.ENOLCK, *_UNSUPPORTED):
                raise
            lock = SoftFileLock(folder / SOFT_LOCK).acquire(timeout=timeout)
    except Timeout as error:
        marker = error.lock_file.endswith(SOFT_LOCK)
        stale = f" If that process was killed, delete {error.lock_file}." if marker else ""
        raise InputError(
            f"Another process is writing to {folder}, and holds its lock. Wait for it, or choose "
            f"another folder with --out.{stale}"
        ) from None
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise cannot_write(folder, error) from None
        raise InputError(
            f"Cannot write to {folder}: {error.strerror}. Choose another folder with --out."
        ) from None
    with lock:
        yield
