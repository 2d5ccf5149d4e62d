"""The run folder on disk. Each file appears whole or not at all, and one process writes."""

import errno
import json
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock, Timeout
from safetensors import SafetensorError

from nnassay._errors import InputError
from nnassay.evidence import to_table
from nnassay.runs._command import command_for
from nnassay.runs._files import cannot_write, write_whole
from nnassay.runs._job import Artifact, Checkpoint, Job, Output
from nnassay.runs._manifest import FORMAT, Manifest
from nnassay.verdicts import Claim

# What a start that was killed early, or a file browser, may leave in an otherwise empty folder.
_HARMLESS = {".lock", ".manifest.json.part", ".DS_Store", "Thumbs.db", "desktop.ini"}


class RunFolder:
    """Reads and writes one run's files."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)

    def check_usable(self, manifest: Manifest | None = None) -> None:
        """Raises unless the folder is new, empty, or holds a run (this very run, if given)."""
        fix = "Choose another folder with --out; nothing was changed."
        existing = next(each for each in (self.path, *self.path.parents) if each.exists())
        if not existing.is_dir():
            raise InputError(f"{existing} is a file, not a folder. {fix}")
        if not os.access(existing, os.W_OK):
            raise InputError(f"{existing} cannot be written to. {fix}")
        # Listed once, since another writer may be starting the run just now.
        names = {each.name for each in self.path.iterdir()} if existing == self.path else set()
        if "manifest.json" in names:
            stored = self.manifest()
            if manifest and (differences := list(stored.differences(manifest))):
                raise InputError(f"{self.path} holds another run: {'; '.join(differences)}. {fix}")
        elif strangers := sorted(names - _HARMLESS):
            raise InputError(
                f"{self.path} is not empty (it holds {strangers[0]}), and is not an nnassay "
                f"run. {fix}"
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other writers out. The system frees the lock when a process dies."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.path / ".lock").acquire(timeout=0)
        except Timeout:
            raise InputError(
                f"Another process is writing to {self.path}, and holds its lock. Wait for it, or "
                "choose another folder with --out."
            ) from None
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise cannot_write(self.path, error) from None
            raise InputError(
                f"Cannot write to {self.path}: {error.strerror}. Choose another folder with --out."
            ) from None
        with lock:
            yield

    @contextmanager
    def opened(self, manifest: Manifest, claims: Sequence[Claim]) -> Iterator[None]:
        """Starts or resumes the run, under the lock, with the claims stored before any row."""
        self.check_usable(manifest)
        with self.locked():
            self.check_usable(manifest)
            if not (self.path / "manifest.json").exists():
                command = command_for(self.path) or manifest.command
                self._write_manifest(manifest, finished=False, command=command)
            if not (self.path / "claims.json").exists():
                stored = [claim.model_dump(mode="json") for claim in claims]
                self.write_json("claims.json", {"format": FORMAT, "claims": stored})
            yield

    def mark(self, *, finished: bool) -> None:
        """Records whether every job has run, and drops what only unfinished jobs would need."""
        manifest = self.manifest()
        if manifest.finished != finished:
            names = manifest.evidence or [path.name for path in self._evidence_files() if finished]
            self._write_manifest(manifest, finished=finished, evidence=names)
        if finished:
            shutil.rmtree(self.path / ".scratch", ignore_errors=True)

    def manifest(self) -> Manifest:
        if not (self.path / "manifest.json").is_file():
            raise InputError(
                f"{self.path} is not an nnassay run: it has no manifest.json. Give the folder "
                "that --out named."
            )
        return self._read_json("manifest.json", Manifest.model_validate)

    def claims(self) -> list[Claim]:
        return self._read_json("claims.json", lambda held: [Claim(**c) for c in held["claims"]])

    def evidence(self) -> pd.DataFrame:
        """Every job's rows, in the order of the jobs' keys."""
        tables, listed = [], set(self.manifest().evidence)
        for path in self._evidence_files():
            if listed and path.name not in listed:
                raise InputError(
                    f"{path} is no job of this run, and a copy of one would count its rows "
                    "twice. Move it out of the folder."
                )
            if (rows := _whole_rows(path)) is None:
                raise InputError(
                    f"{path} is damaged. Run the original command again, which redoes that job."
                )
            tables.append(rows)
        if not tables:
            raise InputError(f"{self.path} has no evidence. Run the original command again.")
        table = pa.concat_tables(tables, promote_options="permissive")
        return table.to_pandas(types_mapper={pa.int64(): pd.Int64Dtype()}.get)

    def artifact(self, job: Job) -> Artifact:
        return Artifact(self.path / self._artifact_name(job))

    def checkpoint(self, job: Job) -> Checkpoint:
        return Checkpoint(self.path / ".scratch" / f"{job.key}.checkpoint")

    def has_artifact(self, job: Job) -> bool:
        try:
            return self.artifact(job).facts is not None
        except (OSError, SafetensorError):
            return False

    def is_done(self, job: Job) -> bool:
        if _whole_rows(self.path / "evidence" / f"{job.key}.parquet") is None:
            return False
        return not job.keep or self.has_artifact(job)

    def store(self, job: Job, output: Output, schema: pa.Schema) -> None:
        """The rows go last, since their file is what marks the job as done."""
        if output.arrays or output.facts:
            self.write(self._artifact_name(job), output.write_artifact)
        self.write_rows(job.key, to_table(output.rows, schema))
        self.checkpoint(job).discard()

    def write_rows(self, key: str, table: pa.Table) -> None:
        fill = partial(pq.write_table, table, write_page_checksum=True)
        self.write(f"evidence/{key}.parquet", fill)

    def write_json(self, name: str, held: Any) -> None:
        text = json.dumps(held, indent=2, ensure_ascii=False, allow_nan=False) + "\n"
        self.write_bytes(name, text.encode())

    def write_bytes(self, name: str, content: bytes) -> None:
        self.write(name, lambda path: path.write_bytes(content))

    def write(self, name: str, fill: Callable[[Path], object]) -> None:
        write_whole(self.path / name, fill)

    def _write_manifest(self, manifest: Manifest, **changes: Any) -> None:
        changed = manifest.model_copy(update=changes)
        self.write_json("manifest.json", changed.model_dump(mode="json"))

    def _evidence_files(self) -> list[Path]:
        return sorted((self.path / "evidence").glob("[!.]*.parquet"))

    def _artifact_name(self, job: Job) -> str:
        return f"{'artifacts' if job.keep else '.scratch'}/{job.key}.safetensors"

    def _read_json(self, name: str, build: Callable[[Any], Any]) -> Any:
        try:
            held = json.loads((self.path / name).read_text(encoding="utf-8"))
            if held["format"] <= FORMAT:
                return build(held)
        except (OSError, ValueError, KeyError, TypeError):
            raise InputError(
                f"{self.path / name} is missing or damaged, or is not from an nnassay run. "
                "Restore it, or use another folder; nothing was changed."
            ) from None
        raise InputError(
            f"{self.path} has format {held['format']}, and this nnassay reads up to {FORMAT}. "
            "Upgrade nnassay."
        )


def _whole_rows(path: Path) -> pa.Table | None:
    """A job's rows, or None if its file is missing, is cut short or fails its checksums."""
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            rows = file.read().replace_schema_metadata()
            return rows if len(rows) == file.metadata.num_rows else None
    except (OSError, ValueError, pa.ArrowException):
        return None
