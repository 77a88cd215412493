"""python -m attentile demo"""

import argparse

import torch

from attentile import attention, explain
from attentile._bench import machine, report
from attentile._bench.attention import AttentionCase
from attentile._bench.case import OURS
from attentile._bench.measure import measure
from attentile._info import mismatches
from attentile._native.library import has_gpu


def run(_: argparse.Namespace) -> int:
    """One layer of Llama 3 8B: 32 query heads on 8 key heads of 128 features."""
    gpu = has_gpu()
    device = torch.device("cuda" if gpu else "cpu")
    dtype, tokens = (torch.bfloat16, 8192) if gpu else (torch.float32, 1024)
    peers = ("cudnn", "flash") if gpu else ("pytorch",)
    shape = (1, 32, 8, tokens, tokens, 128)
    case = AttentionCase(dtype, *shape, causal=True, layout="BLHD", peers=peers)
    print(machine.describe(device.type))
    for sentence in mismatches():
        print(f"Warning: {sentence}.")
    print(f"Llama 3 8B's attention: {case.label}\n")
    with torch.no_grad():
        print(explain(attention, *case.tensors(device), causal=True), flush=True)

    units = report.UNITS[device.type]
    rows = list(measure(case, device, case.passes))
    for row in rows:
        header = [row.pass_name, "error", units.time, units.rate, "attentile's speed-up"]
        body = [
            [
                name if name in (OURS, "pytorch") else f"pytorch {name}",
                report.error_of(outcome),
                units.time_of(outcome),
                units.rate_of(outcome, row),
                "" if name == OURS else report.ratio_of(row, name),
            ]
            for name, outcome in row.outcomes.items()
        ]
        print("", *report.markdown(header, body), sep="\n")
    print("\nErrors are relative to the formula in float64.", *report.failures(rows), sep="\n")
    return int(any(row.failed for row in rows))
