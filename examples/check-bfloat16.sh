#!/usr/bin/env bash
# Is bfloat16 close enough to float32 on these prompts? The exit status is 0 if so, and 1 if not.
# Usage: [MODEL=name] [TOLERANCE=gap] check-bfloat16.sh [REQUESTS]
set -euo pipefail
requests=${1:-$(dirname "$0")/golden/prompts.jsonl}
out=$(mktemp -d)
trap 'rm -rf "$out"' EXIT

for dtype in float32 bfloat16; do
  batchgen run --model "${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}" --dtype "$dtype" \
    --temperature 0 --logprobs 5 -i "$requests" -o "$out/$dtype.jsonl" || exit 2
done

# bfloat16 has 8 significant bits, so between 16 and 32 its values are 0.125 apart.
batchgen compare "$out/float32.jsonl" "$out/bfloat16.jsonl" \
  --tolerance "${TOLERANCE:-0.5}" --allow-near-ties
