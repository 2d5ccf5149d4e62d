"""Counts the planted faults that nnassay, gradcheck and anomaly detection each catch.

    python benchmarks/gradient_rivals.py

Prints a CSV. gradcheck is given float64 copies of the inputs, as it asks.
"""

import csv
import sys
import warnings
from pathlib import Path
from typing import Any

import torch

import nnassay


def by_gradcheck(case: Any) -> bool:
    inputs = [each.double().requires_grad_() for each in case.inputs]
    return not torch.autograd.gradcheck(case.fn, inputs, raise_exception=False)


def by_anomaly_detection(case: Any) -> bool:
    with warnings.catch_warnings(action="ignore"), torch.autograd.detect_anomaly():
        try:
            case.fn(*(each.clone().requires_grad_() for each in case.inputs)).sum().backward()
        except RuntimeError as error:
            return "returned nan values" in str(error)
    return False


def main() -> None:
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    from gradient_cases import FURTHER, KNOWN

    rows = csv.writer(sys.stdout, lineterminator="\n")
    rows.writerow(["set", "case", "nnassay", "operation named", "gradcheck", "detect_anomaly"])
    for label, cases in (("known", KNOWN), ("further", FURTHER)):
        for name, case in cases.items():
            found = nnassay.check_gradients(case.fn, case.inputs).evidence.dropna(subset="cause")
            named = any(case.operation in each for each in found["operation"])
            rows.writerow(
                [label, name, len(found) > 0, named, by_gradcheck(case), by_anomaly_detection(case)]
            )


if __name__ == "__main__":
    main()
