"""A pytest plugin that ends the output with the skipped tests, grouped by reason."""

from collections import defaultdict

import pytest

_MAX_FILES = 3


@pytest.hookimpl(wrapper=True, tryfirst=True)  # The outermost wrapper writes after pytest's own last line.
def pytest_sessionfinish(session):
    result = yield
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if reporter and reporter.stats and not session.config.option.collectonly:
        # One write, so that the other half of `make test` cannot come between its lines.
        reporter.write(summary(reporter.stats.get("skipped", [])), flush=True)
    return result


def summary(reports):
    """Return the text for pytest's reports of skipped tests, with the commonest reason first."""
    if not reports:
        return "No test was skipped.\n"
    files_by_reason = defaultdict(list)
    for report in reports:
        _, _, reason = report.longrepr
        files_by_reason[reason.removeprefix("Skipped: ")].append(report.nodeid.partition("::")[0])
    lines = [f"{len(reports)} skipped. docs/testing.md says what each kind of test needs."]
    for reason, files in sorted(files_by_reason.items(), key=lambda item: -len(item[1])):
        names = sorted(set(files))
        rest = f" and {len(names) - _MAX_FILES} more" if len(names) > _MAX_FILES else ""
        lines += [f"{len(files):5}  {reason}", f"       in {', '.join(names[:_MAX_FILES])}{rest}"]
    return "\n".join(lines) + "\n"
