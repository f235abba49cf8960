"""A run folder in, its summary out."""

from dataclasses import replace

import numpy as np

from perfkit.analysis import server, thresholds, trends, verdict, wording
from perfkit.analysis.checks import check_results
from perfkit.analysis.client import client_findings
from perfkit.analysis.figures import count_outcomes, stage_figures
from perfkit.analysis.reconcile import statistics_findings
from perfkit.analysis.records import NEVER, Records
from perfkit.analysis.replicas import replica_findings
from perfkit.analysis.resources import Readings, add_resources, read_telemetry, resource_findings
from perfkit.analysis.stage import Stage
from perfkit.analysis.stalls import stall_findings
from perfkit.analysis.summary import StageSummary, Summary
from perfkit.findings import Finding
from perfkit.store.folder import RunFolder


def summarize(folder: RunFolder, records: Records | None = None) -> Summary:
    """Pass `records` if they are read already, as for a report's plots."""
    facts, readings = folder.facts, read_telemetry(folder)
    records = records or Records.read(folder)
    excused = verdict.excused_stages(facts)
    stages = [Stage(number, facts, records) for number in range(len(records.stages))]
    summaries, staged = [], []
    for stage in stages:
        summary, found = summarize_stage(stage, readings)
        summaries.append(summary)
        if stage.number in excused:
            found = [_excuse(finding) for finding in found]
        staged += [(stage.number, finding) for finding in found]

    judged = [(stage, summaries[stage.number]) for stage in stages if stage.number not in excused]
    results = thresholds.threshold_results(facts, judged)
    whole = facts.state == "finished" and bool(stages) and all(s.complete for s, _ in judged)
    staged += thresholds.threshold_findings(results, ran_to_the_end=whole)
    findings = [
        *facts.findings,
        *verdict.failure_findings(facts, records, results),
        *wording.merge_stages(staged, [stage.label for stage in stages]),
        *thresholds.few_samples(facts, [summary for _, summary in judged]),
    ]
    findings = wording.by_severity([*verdict.state_findings(facts, records, findings), *findings])
    tables = [records.alone, *records.stages]
    counts = count_outcomes(tables)
    decision, reason = verdict.decide(facts, records, findings)
    return Summary(
        name=facts.name,
        verdict=decision,
        reason=reason,
        stages=summaries,
        findings=findings,
        thresholds=results,
        checks=check_results(facts, stages, counts, findings),
        requests_total=counts.total,
        requests_sent=sum(int(np.count_nonzero(rows.sent_ns != NEVER)) for rows in tables),
        counts_all_phases=counts,
        capacity=facts.capacity,
    )


def summarize_stage(stage: Stage, readings: Readings) -> tuple[StageSummary, list[Finding]]:
    """Its figures, and the findings that need nothing from other stages."""
    summary = stage_figures(stage)
    summary.server = server.server_figures(stage)
    summary.time_split = server.time_split(stage, summary)
    add_resources(stage, summary, readings)
    summary.explanation = server.explanation(stage, summary)

    findings = client_findings(stage, summary)
    # A client that is behind also reads its answers late, which would pass for a slow server.
    client_bound = any(worker.client_bound for worker in summary.by_worker.values())
    overload = [] if client_bound else trends.overload_findings(stage)
    stalls = stall_findings(stage)
    findings += overload + stalls
    if not findings:
        findings += trends.settling_findings(stage)
    # The queue behind a pause says nothing about how requests usually wait.
    findings += [
        f for f in statistics_findings(stage) if not (stalls and f.kind == "batching-unused")
    ]
    findings += replica_findings(summary)
    findings += resource_findings(stage, summary, readings, overloaded=bool(overload))
    return summary, findings


def _excuse(finding: Finding) -> Finding:
    return replace(finding, severity="warning") if finding.kind == "client-bound" else finding
