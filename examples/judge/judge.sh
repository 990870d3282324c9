#!/usr/bin/env bash
# Answer questions into answers.parquet, and judge the answers into verdicts.csv.
# Usage: [MODEL=name] [JUDGE=name] judge.sh [QUESTIONS]
set -euo pipefail
here=$(dirname "$0")
model=${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}

batchgen run --model "$model" -i "${1:-$here/questions.csv}" -o answers.parquet \
  --chat --template '{question}' --max-tokens 48

# Each row still has its question and reference, and now a response too.
batchgen run --model "${JUDGE:-$model}" -i answers.parquet -o verdicts.csv \
  --chat --template "@$here/judge.txt" --choice Yes --choice No
