#!/usr/bin/env bash
# A smoke job for CI: every request succeeds, and the batch size changes no byte of the output.
# Usage: [MODEL=name] smoke.sh [MODEL]
set -euo pipefail
model=${1:-${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}}
prompts=$(dirname "$0")/prompts.jsonl
out=$(mktemp -d)
trap 'rm -rf "$out"' EXIT

batchgen run --model "$model" --dtype float32 -i "$prompts" -o "$out/together.jsonl"
batchgen run --model "$model" --dtype float32 --max-num-seqs 1 --quiet < "$prompts" > "$out/alone.jsonl"

batchgen compare "$out/together.jsonl" "$out/alone.jsonl"  # It says where. cmp checks every byte.
cmp "$out/together.jsonl" "$out/alone.jsonl"
[ "$(wc -l < "$out/together.jsonl")" -eq "$(wc -l < "$prompts")" ]
echo "The smoke job passed."
