"""What the report says in words follows from the run's own claims and rows."""

import html
import re

import numpy as np
import pytest
import tables
import torch

import nnassay


def methods(result):
    return html.unescape(re.search(r'class="methods">(.*?)</p>', result._repr_html_(), re.S)[1])


def strata(effects):
    rng, units = np.random.default_rng(0), ("seed", "item")
    parts = (
        tables.two_arms(tables.crossed(rng, effect, seeds=5), units).assign(stratum=f"s{i}")
        for i, effect in enumerate(effects)
    )
    return nnassay.compare(tables.table(*parts), margin=0.25)


def test_the_methods_name_the_margin_the_interval_and_the_correction_that_were_used():
    one, three = methods(strata([5])), methods(strata([5, 5, 5]))
    assert "0.25" in one and "t interval over seeds and items" in one
    assert "No correction" in one and three.count("Satterthwaite") == 1
    rows = tables.table(
        *(tables.arm(name, "treatment", tables.rate(30, 40)) for name in "ab"),
        tables.arm("base", "baseline", tables.rate(5, 40)),
    )
    two = methods(nnassay.compare(rows))
    assert "Holm's" in two and "(up to 2)" in two and "Satterthwaite" not in two


def test_a_long_list_of_findings_ends_on_a_tally_that_names_the_odd_one():
    summary = str(strata([5] * 9 + [-5])).partition("Summary by claim")[2]
    assert "beats-controls: 9 supported, 1 refuted" in summary and "Refuted: stratum s9." in summary
    assert "Summary by claim" not in str(strata([5, -5]))


def test_many_passed_checks_are_counted_and_a_failed_one_is_always_printed():
    def loss(*inputs):
        return sum(inputs[:-1]) + inputs[-1] * inputs[-1].detach()

    result = nnassay.check_gradients(loss, tuple(torch.ones(1) for _ in range(25)), progress=False)
    printed = str(result)
    assert len(result.findings) == 25 and printed.count("supported: gradient-correct") == 3
    assert "refuted: gradient-correct (tensor inputs[24])" in printed
    assert "21 more findings of gradient-correct are supported" in printed


@pytest.mark.usefixtures("figures")
def test_a_character_that_no_font_has_is_named_under_its_figure(monkeypatch, recwarn):
    monkeypatch.setattr("nnassay.report._drawing._lacking", lambda _, text: "手" * ("手" in text))
    rows = tables.two_arms((tables.rate(30, 40), tables.rate(5, 40)), ("item",))
    assert "No font" not in nnassay.compare(rows)._repr_html_()
    page = nnassay.compare(rows.replace("ours", "手法"))._repr_html_()
    assert "No font that matplotlib knows has 手" in page
    assert not [each for each in recwarn if "Glyph" in str(each.message)]


def test_each_work_that_the_methods_cite_is_listed_and_no_other():
    page = html.unescape(strata([5])._repr_html_())
    years = re.findall(
        r"(?:\(|, )(\d{4})\)", re.search(r'class="methods">(.*?)</p>', page, re.S)[1]
    )
    assert years and set(re.findall(r"@\w+\{[a-z]+(\d{4}),", page)) == set(years)
