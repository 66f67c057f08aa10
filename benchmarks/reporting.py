"""Command lines in, and tables and pictures out."""

import argparse
import platform
from pathlib import Path

import torch
from tabulate import tabulate

from benchmarks.training import RESULTS


def command_line(description, data=None):
    """`data` says what the script's data folder holds, if it takes one."""
    parser = argparse.ArgumentParser(description=description)
    if data:
        parser.add_argument("folder", type=Path, help=data)
    parser.add_argument("--quick", action="store_true", help="a short run, to see that it works")
    return parser


def hardware(device="cpu"):
    if torch.device(device).type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    kind = f"{platform.machine()} CPU ({torch.backends.cpu.get_cpu_capability()})"
    return f"{kind}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def output_path(name):
    RESULTS.mkdir(exist_ok=True)
    return RESULTS / name


def report(name, rows, device="cpu", digits=".4g"):
    """Prints dictionaries as a Markdown table, and saves it."""
    table = tabulate(rows, "keys", "github", floatfmt=digits, missingval="")
    text = f"{name}, on {hardware(device)}\n\n{table}\n"
    output_path(f"{name}.md").write_text(text)
    print(text, flush=True)
