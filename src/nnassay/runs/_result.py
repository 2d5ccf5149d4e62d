"""What every assay returns."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path

import pandas as pd
import pyarrow as pa

from nnassay._errors import InputError, first_line
from nnassay.report import Page, general_page, html, listed, plain_text, report_files
from nnassay.runs._files import CHECKSUMS
from nnassay.runs._folder import RunFolder, json_bytes
from nnassay.runs._manifest import Manifest
from nnassay.verdicts import Claim, Finding, Judgement, Verdict, judge

Layout = Callable[[Manifest, Judgement], Page]
"""An assay's choice of figures and tables."""

_MOST_NAMED = 20


class Result:
    """A finished run: its findings, and the evidence that they were judged on.

    Print it for the verdicts. In a notebook it shows as the report.
    """

    def __init__(
        self,
        manifest: Manifest,
        claims: Sequence[Claim],
        evidence: pd.DataFrame,
        layout: Layout,
        files: Mapping[str, bytes] | None = None,
        changed: Mapping[str, str] | None = None,
    ) -> None:
        self._manifest = manifest
        self._files = dict(files or {})
        self._changed = dict(changed or {})
        lost = [name for name in manifest.evidence if f"evidence/{name}" not in self._files]
        self._judgement = _unjudged(claims, evidence, lost) if lost else judge(claims, evidence)
        self._layout = _bare_page if lost else layout

    @property
    def findings(self) -> list[Finding]:
        """One finding for each claim."""
        return self._judgement.findings

    @property
    def evidence(self) -> pd.DataFrame:
        """Every measured row."""
        return self._judgement.evidence

    @property
    def notes(self) -> list[str]:
        """What to know before relying on the findings, such as how many pairs went unused."""
        return self._page.notes

    def save(self, dir: str | os.PathLike[str]) -> Path:
        """Writes a run folder that `nnassay.load` and `nnassay report` can open.

        Raises:
            InputError: The folder holds anything but this same run.
        """
        return self._save(dir, probed=True)

    def __str__(self) -> str:
        return plain_text(self._page, self._judgement)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return html(self._page, self._judgement, self._manifest.model_dump(), embedded=True)

    @cached_property
    def _page(self) -> Page:
        page = self._layout(self._manifest, self._judgement)
        if not self._changed:
            return page
        return replace(page, notes=[_changed_note(list(self._changed)), *page.notes])

    def _save(self, dir: str | os.PathLike[str], *, probed: bool) -> Path:
        folder = RunFolder(dir)
        held = [name for name in self._files if name.startswith("evidence/")]
        evidence = self._manifest.evidence or [Path(name).name for name in held] or ["rows.parquet"]
        with folder.opened(self._manifest, probed=probed):
            folder.start(self._manifest, self._judgement.claims, evidence, keep=self._files)
            for name, content in self._files.items():
                folder.write_bytes(name, content)
            if not self._files:
                folder.write_rows("rows", pa.Table.from_pandas(self.evidence, preserve_index=False))
            folder.finish(evidence)
            # Saving does not make a changed file pass for one that the run wrote.
            folder.checksums.files |= {k: v or "0" * 64 for k, v in self._changed.items()}
            if folder.checksums.files.pop(CHECKSUMS, None):
                folder.checksums.run = ""
            folder.checksums.save()
            self._write_report(folder)
        return folder.path

    def _write_report(self, folder: RunFolder) -> None:
        findings = {
            "format": 1,
            "assay": self._manifest.assay,
            "findings": [asdict(finding) for finding in self.findings],
            **({"changed": list(self._changed)} if self._changed else {}),
        }
        # The folder's own record, which has the command that made its rows.
        manifest = folder.manifest().model_dump()
        drawn = report_files(self._page, self._judgement, manifest)
        folder.write_report({"findings.json": json_bytes(findings), **dict(drawn)})


def read_result(folder: RunFolder, layout: Layout) -> Result:
    """Judges a finished folder's rows afresh. The result no longer depends on the folder."""
    manifest = folder.manifest()
    if not manifest.finished:
        raise InputError(
            f"The run in {folder.path} is unfinished. Run its command again to resume it."
        )
    changed, claims = folder.changed(), folder.claims()
    try:
        files = {name: (folder.path / name).read_bytes() for name in folder.job_files()}
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None
    try:
        result = Result(manifest, claims, folder.evidence(), layout, files, changed)
        if changed:
            result.notes  # noqa: B018
    except (InputError, MemoryError):
        raise
    except Exception as error:
        # An edited file can hold anything. An untouched run that fails here shows a bug of ours.
        if not changed:
            raise
        raise InputError(
            f"The run in {folder.path} cannot be judged ({type(error).__name__}: "
            f"{first_line(error)}). {_changed_note(list(changed))}"
        ) from error
    return result


def general_layout(manifest: Manifest, judgement: Judgement) -> Page:
    """The page of a run whose assay has none here, such as one that a user wrote."""
    return general_page(manifest.assay, manifest.notes, judgement)


def _changed_note(names: list[str]) -> str:
    mend = "The original command, run again, restores the run."
    if names == [CHECKSUMS]:
        return f"{CHECKSUMS} is missing or damaged, so no file could be checked. {mend}"
    more = [f"{len(names) - _MOST_NAMED} more"] if len(names) > _MOST_NAMED else []
    return (
        f"Changed or lost since the run wrote them: {listed(names[:_MOST_NAMED] + more)}. The "
        f"verdicts rest on the files as they are now. {mend}"
    )


def _unjudged(claims: Sequence[Claim], evidence: pd.DataFrame, lost: list[str]) -> Judgement:
    """The rows that are left, such as two seeds of three, could give another verdict."""
    others = f", and {len(lost) - 1} more" if len(lost) > 1 else ""
    reason = f"Nothing can be said, because evidence/{lost[0]} is missing{others}."
    findings = []
    for claim in claims:
        verdict = None if claim.kind == "estimate" else Verdict.INVALID
        findings.append(
            Finding(claim.name, claim.where, verdict, None, None, None, 0, "none", reason)
        )
    return replace(judge([], evidence), claims=claims, findings=findings)


def _bare_page(manifest: Manifest, judgement: Judgement) -> Page:
    return Page(
        title=f"This {manifest.assay} run has lost some of its evidence",
        method="No claim was judged.",
        notes=["Run the original command again, which redoes the jobs that are missing."],
    )
