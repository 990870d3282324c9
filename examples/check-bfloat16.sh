#!/usr/bin/env bash
# Is bfloat16 close enough to float32 on these prompts? The exit status is 0 if so, and 1 if not.
# Usage: [MODEL=name] [TOLERANCE=gap] check-bfloat16.sh [REQUESTS]
set -euo pipefail
requests=${1:-$(dirname "$0")/golden/prompts.jsonl}
out=$(mktemp -d)
trap 'rm -rf "$out"' EXIT

run() {
  batchgen run --model "${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}" --dtype "$1" \
    --temperature 0 --logprobs 5 -i "$requests" -o "$out/$1.jsonl" "${@:2}" || exit 2
}
run bfloat16
# Most tokens will agree, so they make a good guess. In float32 a guess changes no byte.
run float32 --draft-file "$out/bfloat16.jsonl"

# bfloat16 has 8 significant bits, so between 16 and 32 its values are 0.125 apart.
batchgen compare "$out/float32.jsonl" "$out/bfloat16.jsonl" \
  --tolerance "${TOLERANCE:-0.5}" --allow-near-ties
