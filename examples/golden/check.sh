#!/usr/bin/env bash
# Fail if a model's output has moved from a golden file. --update writes that file instead.
# Usage: [MODEL=name] [GOLDEN=file] check.sh [--update]
set -euo pipefail
here=$(dirname "$0")
golden=${GOLDEN:-$here/golden.jsonl}
if [[ $# -gt 0 && $* != --update ]]; then
  echo "Usage: $0 [--update]" >&2
  exit 2
fi
out=$(mktemp -d)
trap 'rm -rf "$out"' EXIT

# The golden file is also the guess, so an output that has not moved is checked in a few steps.
draft=()
if [[ -f $golden ]]; then draft=(--draft-file "$golden"); fi
batchgen run --model "${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}" --device cpu \
  --temperature 0 --logprobs 2 -i "$here/prompts.jsonl" -o "$out/now.jsonl" ${draft[@]+"${draft[@]}"}

if [[ $# -gt 0 ]]; then
  cp "$out/now.jsonl" "$golden"
  echo "Wrote $golden."
else
  batchgen compare "$golden" "$out/now.jsonl"
fi
