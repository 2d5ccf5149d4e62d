"""What every assay returns."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path

import pandas as pd
import pyarrow as pa

from nnassay._errors import InputError
from nnassay.report import Page, html, plain_text, report_files
from nnassay.runs._folder import RunFolder
from nnassay.runs._manifest import FORMAT, Manifest
from nnassay.verdicts import Claim, Finding, Judgement, Verdict, judge

Layout = Callable[[Manifest, Judgement], Page]
"""An assay's choice of figures and tables."""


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
    ) -> None:
        self._manifest = manifest
        self._files = dict(files or {})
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
        folder = RunFolder(dir)
        with folder.opened(self._manifest, self._judgement.claims):
            for name, content in self._files.items():
                folder.write_bytes(name, content)
            if not self._files:
                folder.write_rows("rows", pa.Table.from_pandas(self.evidence, preserve_index=False))
            folder.mark(finished=True)
            self._write_report(folder)
        return folder.path

    def __str__(self) -> str:
        return plain_text(self._page, self._judgement)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return html(self._page, self._judgement, self._manifest.model_dump(), embedded=True)

    @cached_property
    def _page(self) -> Page:
        return self._layout(self._manifest, self._judgement)

    def _write_report(self, folder: RunFolder) -> None:
        findings = [asdict(finding) for finding in self.findings]
        folder.write_json(
            "findings.json", {"format": FORMAT, "assay": self._manifest.assay, "findings": findings}
        )
        # The folder's own record, which has the command that first wrote it.
        manifest = folder.manifest().model_dump()
        for name, content in report_files(self._page, self._judgement, manifest):
            folder.write_bytes(name, content)


def _unjudged(claims: Sequence[Claim], evidence: pd.DataFrame, lost: list[str]) -> Judgement:
    """The rows that are left, such as two seeds of three, could give another verdict."""
    others = f", and {len(lost) - 1} more" * (len(lost) > 1)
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


def read_result(folder: RunFolder, layout: Layout) -> Result:
    """Judges a finished folder's rows afresh. The result no longer depends on the folder."""
    manifest = folder.manifest()
    if not manifest.finished:
        raise InputError(
            f"The run in {folder.path} is unfinished. Run its command again to resume it."
        )
    files = {
        path.relative_to(folder.path).as_posix(): path.read_bytes()
        for pattern in ("artifacts/[!.]*.safetensors", "evidence/[!.]*.parquet")
        for path in sorted(folder.path.glob(pattern))
    }
    return Result(manifest, folder.claims(), folder.evidence(), layout, files)
