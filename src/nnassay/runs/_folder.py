"""The run folder on disk: what it holds, and which of that a new start may rely on."""

import json
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import Any, NoReturn

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from safetensors import SafetensorError

from nnassay._errors import InputError
from nnassay.evidence import to_table
from nnassay.runs import _files
from nnassay.runs._files import CHECKSUMS, Checksums, sha256_of
from nnassay.runs._job import Artifact, Checkpoint, Job, Output
from nnassay.runs._manifest import FORMAT, Manifest, command_for, determinism_flags
from nnassay.verdicts import Claim

# What a start that was killed early, or a file browser, may leave in an otherwise empty folder.
_HARMLESS = {
    *(_files.LOCK, _files.SOFT_LOCK, CHECKSUMS, f".{CHECKSUMS}.part", ".manifest.json.part"),
    *(".DS_Store", "Thumbs.db", "desktop.ini", ".ipynb_checkpoints"),
}
_FIX = "Choose another folder with --out; nothing was changed."
_REPORT = ("findings.json", "report.html", "references.bib", "tables/", "figures/")
# These may differ between two starts of one run, and leave what was claimed as it was.
_WORDING = {
    *("subject", "failure", "preflights", "rules", "caveat", "detailed", "leak_warning"),
    *("continuous", "refutation"),
}
_MOST_NAMED = 5
# A `Path` keeps one of the two slashes. One letter is a drive.
_URL = re.compile(r"[a-z][a-z0-9+]+:/")


class RunFolder:
    """Reads and writes one run's files."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike):
            raise InputError(f"A run's folder is given by its path, which {path!r} is not.")
        if _URL.match(os.fspath(path)):
            raise InputError(
                f"'{path}' is a URL, and a run needs a folder. Give one on a local or mounted disk."
            )
        self.path = _files.expanded(path)

    # Starting and finishing

    def check_usable(self, manifest: Manifest | None = None) -> None:
        """Raises unless the folder is new, empty, or holds a run (this very run, if given)."""
        try:
            existing = next(each for each in (self.path, *self.path.parents) if each.exists())
            if not existing.is_dir():
                raise InputError(f"{existing} is a file, not a folder. {_FIX}")
            if not os.access(existing, os.W_OK):
                raise InputError(f"{existing} cannot be written to. {_FIX}")
            # Listed once, since another writer may be starting the run just now.
            names = {each.name for each in self.path.iterdir()} if existing == self.path else set()
        except OSError as error:
            raise InputError(f"Cannot use {self.path}: {error.strerror}. {_FIX}") from None
        if "manifest.json" in names:
            stored = self.manifest()
            if manifest and (differences := list(stored.differences(manifest))):
                self._refuse(differences)
        elif strangers := sorted(names - _HARMLESS):
            raise InputError(
                f"{self.path} is not empty (it holds {strangers[0]}), and is not an nnassay "
                f"run. {_FIX}"
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other writers out."""
        with _files.locked(self.path):
            # Another writer may have added to them before the lock was free.
            self.__dict__.pop("checksums", None)
            yield

    @contextmanager
    def opened(self, manifest: Manifest, *, probed: bool = True) -> Iterator[None]:
        """Holds the lock of a folder that is empty, or holds this run.

        Args:
            probed: Whether the arms must also behave as they did.
        """
        self.check_usable(manifest)
        with self.locked():
            self.check_usable(manifest)
            stored = self._stored()
            if stored and probed and (changes := list(stored.changed_probes(manifest))):
                self._refuse(changes)
            yield

    def resume(
        self, manifest: Manifest, claims: Sequence[Claim], jobs: Sequence[Job], schema: pa.Schema
    ) -> str | None:
        """Resumes the run or starts it. If stored jobs had to be dropped, returns the reason."""
        names = {f"{job.key}.parquet" for job in jobs}
        stored = self._stored()
        doubt = stored and self._doubt(stored, manifest, claims, names, schema)
        if stored is None or doubt:
            self.start(manifest, claims, names)
            return doubt or None
        self._check_no_strays(names)
        if not self.checksums.is_intact("claims.json"):
            self._write_claims(claims)
        elif changes := list(_changed_claims(self.claims(), claims)):
            self._refuse(changes)
        # The jobs that are left are done by this release, so it must be the one to describe them.
        if not (stored.finished and self.checksums.is_intact("manifest.json")):
            self._write_manifest(stored, notes=manifest.notes, details=manifest.details)
        return None

    def start(
        self,
        manifest: Manifest,
        claims: Sequence[Claim],
        evidence: Collection[str],
        keep: Collection[str] = (),
    ) -> None:
        """Removes the files of an earlier start, and stores the claims before any row.

        Args:
            evidence: The names that the files in `evidence/` will have.
            keep: Files that are about to be written again, and so need not go first.
        """
        command = command_for(self.path) or manifest.command
        if stored := self._stored():
            self._check_no_strays({*evidence, *stored.evidence})
            command = command or stored.command
            self._write_manifest(stored, finished=False)
            listed = (f"evidence/{name}" for name in (*stored.evidence, *evidence))
            self._remove({*self.checksums.files, *listed} - {"manifest.json", *keep})
            shutil.rmtree(self.path / ".scratch", ignore_errors=True)
        kept = {name: each for name, each in self.checksums.files.items() if name in keep}
        self.checksums = Checksums(self.path, manifest.identity, kept)
        self._write_manifest(manifest, finished=False, evidence=[], command=command)
        self._write_claims(claims)

    def mark_unfinished(self) -> None:
        if (manifest := self.manifest()).finished:
            self._write_manifest(manifest, finished=False)

    def finish(self, evidence: Iterable[str]) -> None:
        """Records that every job has run, and drops what only unfinished jobs would need."""
        if not (manifest := self.manifest()).finished:
            self._write_manifest(manifest, finished=True, evidence=sorted(evidence))
        self._remove([name for name in self.checksums.files if name.startswith(".scratch/")])
        shutil.rmtree(self.path / ".scratch", ignore_errors=True)
        # What a killed process was writing: our own dot-files, and those of safetensors.
        for pattern in ("evidence/.*.part", "artifacts/.*.part", "artifacts/.tmp??????"):
            for path in self.path.glob(pattern):
                path.unlink()
        self.checksums.save()

    def check_probes(self, before: dict[str, list[float | None]], now: Manifest) -> None:
        """Raises unless probes that a job stored, outside the manifest, came out the same again."""
        stored = self.manifest().model_copy(update={"probes": before})
        now = now.model_copy(update={"determinism": determinism_flags()})
        if changes := list(stored.changed_probes(now)):
            self._refuse(changes)

    def _doubt(
        self,
        stored: Manifest,
        manifest: Manifest,
        claims: Sequence[Claim],
        names: set[str],
        schema: pa.Schema,
    ) -> str | None:
        """Why none of the stored jobs can be trusted, if so."""
        if self.checksums.run != stored.identity:
            return f"{CHECKSUMS} is missing, or does not belong to manifest.json"
        if manifest.probes.keys() - stored.probes.keys():
            return "it has no probe to show that your code still behaves as it did"
        held = set(self._recorded_evidence())
        if not held <= names or (stored.evidence and set(stored.evidence) != names):
            return "its files are not this run's jobs"
        if stored.format < FORMAT:
            tables = (_whole_rows(self.path / "evidence" / name) for name in held)
            if any(each is not None and not each.schema.equals(schema) for each in tables):
                return "its rows have other columns"
            intact = self.checksums.is_intact("claims.json")
            if intact and any(_changed_claims(self.claims(), claims)):
                return "it was made to test other claims"
        return None

    def _refuse(self, differences: Sequence[str]) -> NoReturn:
        more = len(differences) - _MOST_NAMED
        named = [*differences[:_MOST_NAMED], *([f"and {more} more"] if more > 0 else [])]
        raise InputError(f"{self.path} holds another run: {'; '.join(named)}. {_FIX}")

    def _check_no_strays(self, names: Collection[str]) -> None:
        for path in self._evidence_files():
            if path.name not in names and f"evidence/{path.name}" not in self.checksums.files:
                raise _no_job(path)

    # Reading

    def manifest(self) -> Manifest:
        if (stored := self._stored()) is None:
            raise InputError(
                f"{self.path} is not an nnassay run: it has no manifest.json. Give the folder "
                "that --out named."
            )
        return stored

    def claims(self) -> list[Claim]:
        return self._read_json(
            "claims.json", lambda held: [Claim.stored(c) for c in held["claims"]]
        )

    def evidence(self) -> pd.DataFrame:
        """Every job's rows, in the order of the jobs' keys."""
        tables, listed = [], set(self.manifest().evidence)
        for path in self._evidence_files():
            if listed and path.name not in listed:
                raise _no_job(path)
            if (rows := _whole_rows(path)) is None:
                raise InputError(
                    f"{path} is damaged. Run the original command again, which redoes that job."
                )
            tables.append(rows)
        if not tables:
            raise InputError(f"{self.path} has no evidence. Run the original command again.")
        table = pa.concat_tables(tables, promote_options="permissive")
        return table.to_pandas(types_mapper={pa.int64(): pd.Int64Dtype()}.get)

    def job_files(self) -> list[str]:
        """The paths, within the folder, of the jobs' evidence and artifacts."""
        keys = {PurePosixPath(name).stem for name in self.manifest().evidence}
        keys = keys or {path.stem for path in self._evidence_files()}
        names = (f"{kind}/{key}.{suffix}" for kind, suffix in _JOB_FILES for key in sorted(keys))
        # Format 1 has no list, and no other form of an artifact.
        recorded = self.checksums.files if (self.path / CHECKSUMS).exists() else ()
        forms = (name for name in recorded if name.startswith("artifacts/"))
        return sorted(name for name in {*names, *forms} if (self.path / name).is_file())

    def changed(self) -> dict[str, str]:
        """The files that are not as the run wrote them, each with the checksum it should have."""
        recorded = self.checksums.files
        if not self.checksums.run:
            return {CHECKSUMS: ""}
        names = {"manifest.json", "claims.json", *self.job_files(), *recorded}
        return {
            name: recorded.get(name, "")
            for name in sorted(names)
            if not name.startswith((*_REPORT, ".scratch/")) and not self.checksums.is_intact(name)
        }

    @cached_property
    def checksums(self) -> Checksums:
        """Format 1 has none, so its files are taken as they stand, if they can be read."""
        if (found := Checksums.read(self.path)) is not None:
            return found
        if (stored := self._stored()) is None:
            return Checksums(self.path)
        names = ["manifest.json", "claims.json", *self.job_files(), *self._files_of_the_report()]
        names += [f".scratch/{path.name}" for path in self.path.glob(".scratch/*.safetensors")]
        files = {name: each for name in names if (each := sha256_of(self.path / name))}
        return Checksums(self.path, stored.identity if stored.format == 1 else "", files)

    def _files_of_the_report(self) -> Iterator[str]:
        """Those that report.html names, which tells them from a user's own."""
        yield from ("findings.json", "report.html", "tables/findings.csv", "tables/findings.tex")
        if (report := self.path / "report.html").is_file():
            text = report.read_text(encoding="utf-8", errors="replace")
            for stem in re.findall(r"\((tables/[\w.-]+)\.csv\)</span>", text):
                yield from (f"{stem}.csv", f"{stem}.tex")
            for stem in re.findall(r"\((figures/[\w.-]+)\.pdf\)\s*</figcaption>", text):
                yield from (f"{stem}.pdf", f"{stem}.png")

    def _stored(self) -> Manifest | None:
        if not os.path.isfile(self.path / "manifest.json"):  # noqa: PTH113
            return None
        return self._read_json("manifest.json", Manifest.model_validate)

    def _evidence_files(self) -> list[Path]:
        return sorted((self.path / "evidence").glob("[!.]*.parquet"))

    def _recorded_evidence(self) -> list[str]:
        paths = map(PurePosixPath, self.checksums.files)
        return [path.name for path in paths if path.parts[0] == "evidence"]

    def _read_json(self, name: str, build: Callable[[Any], Any]) -> Any:
        try:
            held = json.loads((self.path / name).read_text(encoding="utf-8"))
            if held["format"] <= FORMAT:
                return build(held)
        except (OSError, ValueError, KeyError, TypeError, RecursionError):
            raise InputError(
                f"{self.path / name} is missing or damaged, or is not from an nnassay run. "
                "Restore it, or use another folder; nothing was changed."
            ) from None
        raise InputError(
            f"{self.path} has format {held['format']}, and this nnassay reads up to {FORMAT}. "
            "Upgrade nnassay."
        )

    # Jobs

    def artifact(self, job: Job) -> Artifact:
        return Artifact(self.path / _artifact_name(job))

    def checkpoint(self, job: Job) -> Checkpoint:
        path = self.path / ".scratch" / f"{job.key}.checkpoint"
        return Checkpoint(path, f"{self.checksums.run} {job.key}")

    def has_artifact(self, job: Job) -> bool:
        try:
            intact = self.checksums.is_intact(_artifact_name(job))
            return intact and self.artifact(job).facts is not None
        except (OSError, SafetensorError):
            return False

    def is_done(self, job: Job) -> bool:
        """A file of format 1 may have been damaged before it got its checksum, so it is read."""
        name = f"evidence/{job.key}.parquet"
        if not self.checksums.is_intact(name) or _whole_rows(self.path / name) is None:
            return False
        forms = self._other_forms.get(job.key, ())
        return not job.keep or (
            self.has_artifact(job) and all(map(self.checksums.is_intact, forms))
        )

    @cached_property
    def _other_forms(self) -> dict[str, list[str]]:
        """The files from each job's `Output.files`, as they were listed when the run resumed."""
        forms = defaultdict(list)
        for path in map(PurePosixPath, self.checksums.files):
            if path.parts[0] == "artifacts" and path.suffix != ".safetensors":
                forms[path.stem].append(str(path))
        return forms

    def store(self, job: Job, output: Output, schema: pa.Schema) -> None:
        """The rows go last, since their file is what marks the job as done."""
        if output.arrays or output.facts:
            self.write(_artifact_name(job), output.write_artifact)
        for suffix, content in output.files.items():
            self.write_bytes(f"artifacts/{job.key}.{suffix}", content)
        self.write_rows(job.key, to_table(output.rows, schema))
        self.checkpoint(job).discard()

    # Writing

    def write_report(self, files: Mapping[str, bytes]) -> None:
        """Puts these in the place of the earlier report's files."""
        self._remove([n for n in self.checksums.files if n.startswith(_REPORT) and n not in files])
        for name, content in files.items():
            self.write_bytes(name, content)
        self.checksums.save()

    def write_rows(self, key: str, table: pa.Table) -> None:
        def fill(path: Path) -> None:
            # Given a name, Arrow would take one with a colon for a URL.
            with path.open("wb") as file:
                pq.write_table(table, file, write_page_checksum=True)

        self.write(f"evidence/{key}.parquet", fill)

    def write_bytes(self, name: str, content: bytes) -> None:
        self.write(name, partial(_fill_with, content))

    def write(self, name: str, fill: Callable[[Path], object]) -> None:
        self.checksums.write_file(name, fill)

    def _write_manifest(self, manifest: Manifest, **changes: Any) -> None:
        changed = manifest.model_copy(update=changes)
        self.write_bytes("manifest.json", json_bytes(changed.model_dump(mode="json")))

    def _write_claims(self, claims: Sequence[Claim]) -> None:
        stored = [claim.model_dump(mode="json") for claim in claims]
        self.write_bytes("claims.json", json_bytes({"format": 1, "claims": stored}))

    def _remove(self, names: Iterable[str]) -> None:
        """A table or figure that the user has edited is theirs, and stays."""
        for name in names:
            edited = name.startswith(("tables/", "figures/")) and not self.checksums.is_intact(name)
            inside = ".." not in PurePosixPath(name).parts
            try:
                if inside and not edited:
                    (self.path / name).unlink(missing_ok=True)
            except OSError as error:
                raise _files.cannot_write(self.path / name, error) from None
            self.checksums.files.pop(name, None)


_JOB_FILES = (("artifacts", "safetensors"), ("evidence", "parquet"))


def json_bytes(held: Any) -> bytes:
    return (json.dumps(held, indent=2, ensure_ascii=False, allow_nan=False) + "\n").encode()


def _fill_with(content: bytes, path: Path) -> None:
    path.write_bytes(content)


def _artifact_name(job: Job) -> str:
    return f"{'artifacts' if job.keep else '.scratch'}/{job.key}.safetensors"


def _no_job(path: Path) -> InputError:
    return InputError(
        f"{path} is no job of this run, and a copy of one would count its rows twice. Move it "
        "out of the folder."
    )


def _changed_claims(before: Sequence[Claim], after: Sequence[Claim]) -> Iterator[str]:
    if len(before) != len(after):
        yield f"it has {len(before)} claims, and this one has {len(after)}"
        return
    for old, new in zip(before, after, strict=True):
        was, now = _substance(old), _substance(new)
        for key in (key for key in was if was[key] != now[key]):
            yield f"the {key} of the claim '{old.name}' was {was[key]!r} and is now {now[key]!r}"


def _substance(claim: Claim) -> dict[str, Any]:
    """What it tests. An estimate tests nothing, so its interval may be drawn on any scale."""
    # The margin of an exact check may be the model's measured noise, which rounding moves.
    ignored = {"exact": {"margin"}, "estimate": {"scale"}}.get(claim.kind, set())
    held = claim.model_dump(mode="json", exclude=_WORDING | ignored)
    return held | {"conditions": [_substance(each) for each in claim.conditions]}


def _whole_rows(path: Path) -> pa.Table | None:
    """A job's rows, or None if its file is missing, is cut short or fails its checksums."""
    try:
        with path.open("rb") as raw, pq.ParquetFile(raw, page_checksum_verification=True) as file:
            rows = file.read(use_threads=False).replace_schema_metadata()
            return rows if len(rows) == file.metadata.num_rows else None
    except (OSError, ValueError, pa.ArrowException):
        return None
