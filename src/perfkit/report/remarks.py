"""The sentences that go under the tables, where there is no room for more tables."""

from perfkit.analysis.summary import Summary
from perfkit.report import check_tables, server_tables
from perfkit.store.facts import RunFacts


def remarks(summary: Summary, facts: RunFacts) -> list[str]:
    sentences = [
        *server_tables.explanations(summary, brief=True),
        check_tables.cold_start_sentence(facts),
        *check_tables.value_check_sentences(facts),
        *server_tables.not_measured(summary, facts),
    ]
    return [sentence for sentence in sentences if sentence]
