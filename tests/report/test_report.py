import html
import re

import matplotlib
import pandas as pd
import pytest
import tables

import nnassay

NAMES = ["<script>alert(1)</script>", r"$\input{x}_a$ 5% & #", "=1+1"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    roles = ["treatment", "baseline", "null"]
    arms = [
        tables.arm(name, role, tables.rate(right, 40), stratum="_s$^$")
        for name, role, right in zip(NAMES, roles, (30, 5, 6), strict=True)
    ]
    return nnassay.compare(tables.table(*arms)).save(tmp_path_factory.mktemp("run"))


def test_users_text_stays_text(folder):
    page = (folder / "report.html").read_text()
    assert "<script" not in page and "&lt;script&gt;" in page
    latex = (folder / "tables/arms.tex").read_text()
    assert r"\$\textbackslash{}input\{x\}\_a\$ 5\% \& \#" in latex
    assert set(pd.read_csv(folder / "tables/arms.csv")["arm"]) == {*NAMES[:2], "'=1+1"}


@pytest.mark.usefixtures("figures")
def test_the_page_is_offline_with_verdicts_first(toy_run):
    page = (toy_run / "report.html").read_text()
    assert all(link.startswith("data:") for link in re.findall(r'(?:src|href)="([^"]*)', page))
    assert page.index("supported") < page.index("<img")
    assert page.count("<img") == len(list(toy_run.glob("figures/*.pdf"))) == 5


@pytest.mark.usefixtures("figures")
def test_figures_embed_truetype_fonts(folder):
    pdf = (folder / "figures/arms.pdf").read_bytes()
    assert b"/FontFile2" in pdf and b"/Type3" not in pdf


@pytest.mark.usefixtures("figures")
def test_a_notebook_gets_a_fragment_and_keeps_its_style(folder):
    with matplotlib.rc_context({"font.size": 23}):
        fragment = nnassay.load(folder)._repr_html_()
        assert matplotlib.rcParams["font.size"] == 23
    assert "<html" not in fragment and "<img" in fragment


def test_a_column_that_never_changes_is_said_once_and_stays_in_the_file(folder):
    page = html.unescape((folder / "report.html").read_text())
    assert "<th>stratum</th>" not in page and page.count("<b>stratum</b> _s$^$;") == 2
    assert "<th>arm</th>" in page and "<th>estimate</th>" in page
    assert set(pd.read_csv(folder / "tables/arms.csv")["stratum"]) == {"_s$^$"}
