"""What the reports cost, in time, memory and bytes, for synthetic runs of growing size.

Each row is a fresh process, which imports the report code, reads the run, summarises it and writes
every report. The last column is what drawing the same plots with matplotlib would add.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

STAGES = 4
LIMITS = {"report_bytes": 3_000_000, "seconds": 10, "bytes_per_request": 100}


def peak_bytes():
    """On Linux, getrusage would report the peak of the parent, which wrote the run."""
    status = Path("/proc/self/status")
    if status.exists():
        return 1024 * int(status.read_text().partition("VmHWM:")[2].split()[0])
    return psutil.Process().memory_info().rss


def render(path):
    started = time.perf_counter()
    from perfkit.report import files

    folder = files.RunFolder.open(path)
    summary = files.write_reports(folder)
    result = {"seconds": time.perf_counter() - started, "peak_bytes": peak_bytes()}

    plots = files.run_plots(summary, folder, files.Records.read(folder)).by_name()
    started = time.perf_counter()
    from perfkit.report.charts.figures import draw

    for name, plot in plots.items():
        draw(plot).savefig(path / f"{name}.svg")
    return result | {
        "requests": summary.requests_total,
        "report_bytes": (path / "report.html").stat().st_size,
        "plots": len(plots),
        "matplotlib_seconds": time.perf_counter() - started,
    }


def measure(requests, stages):
    from testbed.runs import big_stage, write_run

    with tempfile.TemporaryDirectory() as path:
        write_run(path, [big_stage(requests // stages) for _ in range(stages)], gpus=2)
        command = [sys.executable, "-m", "benchmarks.report_size", "--render", path]
        return json.loads(subprocess.check_output(command)) | {"stages": stages}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="stop at a million requests")
    parser.add_argument("--render", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.render:
        print(json.dumps(render(arguments.render)))
        return

    sizes = [(10_000, 1), (1_000_000, 1), (10_000_000, 1), (10_000_000, STAGES)]
    rows = [measure(*size) for size in sizes[: 2 if arguments.quick else None]]
    print(
        "| Requests | Stages | Time | report.html | Peak memory | An added request | matplotlib |"
    )
    print("|--:|--:|--:|--:|--:|--:|--:|")
    for row in rows:
        added = row["requests"] - rows[0]["requests"]
        row["bytes_per_request"] = (row["peak_bytes"] - rows[0]["peak_bytes"]) / (added or 1)
        each = f"{row['bytes_per_request']:.0f} B" if added else "-"
        print(
            f"| {row['requests']:,} | {row['stages']} | {row['seconds']:.2f} s "
            f"| {row['report_bytes'] / 1000:.0f} kB | {row['peak_bytes'] / 1e6:.0f} MB | {each} "
            f"| +{row['matplotlib_seconds']:.1f} s for {row['plots']} plots |"
        )
    print()
    for key, limit in LIMITS.items():
        met = all(row[key] < limit for row in rows)
        print(f"- {key.replace('_', ' ')} under {limit:,}: {'met' if met else 'NOT met'}")


if __name__ == "__main__":
    main()
