#!/usr/bin/env bash
# Turn each row of a CSV into an object that fits a JSON schema, and print those as JSON Lines.
# Usage: [MODEL=name] extract.sh [CSV]
set -euo pipefail
here=$(dirname "$0")

# The schema only masks tokens. The model learns what the fields mean from the prompt.
batchgen run --model "${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}" \
  -i "${1:-$here/orders.csv}" --id-field order --template "@$here/prompt.txt" \
  --json-schema "@$here/schema.json" --max-tokens 256 |
  python3 "$here/objects.py"
