"""Read result lines on stdin, print each mistake, and then the accuracy."""

import json
import sys
from typing import Any


def mistake(output: dict[str, Any], expected: list[dict[str, Any]]) -> str | None:
    """The order of the calls does not matter, and 40 is the same as 40.0."""
    if "warning" in output:  # A broken call must not pass for a choice to call nothing.
        return f"{output['warning']}: {output['text']!r}"
    calls = output.get("tool_calls", [])
    if all(calls.count(call) == expected.count(call) for call in calls + expected):
        return None
    return f"called {json.dumps(calls)}, not {json.dumps(expected)}"


results = [json.loads(line) for line in sys.stdin.buffer]
if not results or any(result["error"] for result in results):
    sys.exit("Not every request ran, so there is no score.")

right = 0
for result in results:
    if found := mistake(result["outputs"][0], result["metadata"]["expected"]):
        print(f"{result['id']}: {found}")
    else:
        right += 1
print(f"Accuracy: {right} of {len(results)} ({right / len(results):.0%})")
