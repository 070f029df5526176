"""What the tests of the page share."""

import json
from unittest.mock import patch

from fedcouple.report import windows
from fedcouple.report.page import write_report
from fedcouple.runs.folder import RunFolder


def quick_report(runs, out=None, views=2):
    """With few PCA views, since each costs a KMeans run."""
    with patch.object(windows, "MAX_VIEWS", views):
        return write_report(runs, out)


def rewrite(path, change):
    """Applies `change` to each line of a run."""
    lines = RunFolder(path).rounds()
    for line in lines:
        change(line)
    (path / "rounds.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
