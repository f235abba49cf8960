"""`perfkit run`"""

from pathlib import Path
from typing import Any

import click

from perfkit.cli.scenario_flags import flagged_scenario, scenario_flags
from perfkit.errors import ExitCode

# A wrong answer outranks a run that could not be trusted.
_GRAVEST_FIRST = (ExitCode.FAILED, ExitCode.INTERRUPTED, ExitCode.UNTRUSTED, ExitCode.PASSED)


@click.command("run")
@scenario_flags
@click.option(
    "--repeat",
    type=click.IntRange(1, 1000),
    default=1,
    metavar="N",
    help="Make N runs in one folder, for `perfkit compare`.",
)
def command(out: Path | None, processes: int, repeat: int, **flags: Any) -> int:
    """Run SCENARIO, a file or the name of a shipped one, and check every answer."""
    scenario = flagged_scenario(**flags)

    from perfkit.cli.progress_display import progress_display
    from perfkit.report.terminal import print_summary
    from perfkit.runner.run import repeats, run_scenario

    exit_codes = []
    for each, folder in repeats(scenario, out, repeat):
        with progress_display() as progress:
            run = run_scenario(each, folder, processes=processes, progress=progress)
        print_summary(run.summary, run.folder)
        exit_codes.append(ExitCode(run.summary.exit_code))
        if run.folder.facts.state != "finished":
            break
    return min(exit_codes, key=_GRAVEST_FIRST.index)
