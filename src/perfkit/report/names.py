"""The files that reports add to a run folder, and those of a comparison."""

REPORT = "report.html"
MARKDOWN = "summary.md"
JUNIT = "junit.xml"

COMPARISON = "comparison.json"
COMPARISON_REPORT = "comparison.html"
COMPARISON_MARKDOWN = "comparison.md"


def batch_csv(place: int) -> str:
    """In the order in which the report shows the tables."""
    return "batch_table.csv" if place == 0 else f"batch_table_{place + 1}.csv"
