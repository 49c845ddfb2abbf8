name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cache/huggingface
            ~/topicbench-data
          key: data-${{ hashFiles('datasets/*.py') }}
      - name: Fetch the datasets
        run: |
          echo "BENCH_DATA=$HOME/topicbench-data" >>"$GITHUB_ENV"
          ./run_all.sh set-up
          .venv/bin/python -m bench data tgredial personachat durecdial tgredial-mini personachat-mini --data-dir ~/topicbench-data
      - run: ./run_all.sh test
