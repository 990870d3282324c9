# Copy this to .github/workflows/. In another repository, copy this folder too, and change the
# last two steps to name batchgen's source and the folder.
name: Model smoke test

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

jobs:
  golden:
    runs-on: ubuntu-latest
    timeout-minutes: 15
    env:
      MODEL: HuggingFaceTB/SmolLM2-135M-Instruct
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface/hub
          key: model-${{ env.MODEL }}
      - name: Install PyTorch without its CUDA libraries
        run: pip install torch --index-url https://download.pytorch.org/whl/cpu
      - name: Install batchgen
        run: pip install .
      - name: Compare with the golden file
        run: examples/golden/check.sh
