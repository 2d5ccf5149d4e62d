"""Which items an output's NaN or infinite logits leave without a score."""

import pytest
import torch

from nnassay.models import broken_items


@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_a_fault_counts_at_the_last_position_and_not_in_padding_before_it(fault):
    logits = torch.zeros(4, 5, 3)
    logits[0, :2] = logits[1, 3:, 0] = logits[2] = fault
    assert broken_items(logits, 4) == broken_items(logits[:, -1], 4) == [1, 2]
    assert broken_items(logits[:, -1, 0], 4) == [1, 2]


def test_rows_that_are_not_the_items_mark_them_all():
    logits = torch.zeros(6, 3)
    assert broken_items(logits, 2) == []
    logits[4, 1] = torch.nan
    assert broken_items(logits, 2) == broken_items(logits[4, 1], 2) == [0, 1]


def test_masked_classes_and_large_logits_are_no_fault():
    assert broken_items(torch.tensor([[0, -torch.inf], [1, 2]]), 2) == []
    assert broken_items(torch.full((2, 3), 6e4, dtype=torch.float16), 2) == []
