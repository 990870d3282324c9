"""Read result lines on stdin, and print the object that each holds, with its id."""

import json
import sys

status = 0
for result in map(json.loads, sys.stdin.buffer):
    # Only an output that ended by itself is sure to fit the schema.
    if result["error"] or result["outputs"][0]["finish_reason"] != "stop":
        cause = result["error"]["message"] if result["error"] else "cut off: raise --max-tokens"
        print(f"{result['id']}: {cause}", file=sys.stderr)
        status = 3
    else:
        print(json.dumps({"id": result["id"], **json.loads(result["outputs"][0]["text"])}))
sys.exit(status)
