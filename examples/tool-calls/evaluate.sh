#!/usr/bin/env bash
# Offer three functions with each request, and count the replies that make the expected calls.
# Usage: [MODEL=name] evaluate.sh [CASES]
set -euo pipefail
here=$(dirname "$0")

# Each case's `expected` is no option, so it comes back beside the result, under `metadata`.
batchgen run --model "${MODEL:-ibm-granite/granite-4.0-350m}" -i "${1:-$here/cases.jsonl}" \
  --tools "@$here/tools.json" --temperature 0 --max-tokens 128 |
  python3 "$here/score.py"
