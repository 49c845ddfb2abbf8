#!/usr/bin/env bash
# ./run_all.sh [options of `python -m bench run`]   run the main models and baselines on both tasks, with ablations
# ./run_all.sh test                                 run the linters, the type checker and the tests
# ./run_all.sh trials                               run the slow tests: interruptions, a cluster, installs, large models
# ./run_all.sh accept                               regenerate the regression baselines and the manual's generated tables
# ./run_all.sh reference [options]                  execute the missing and stale runs of results/reference
# ./run_all.sh set-up                               only create the environment, .venv
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
python=$root/.venv/bin/python
# Modules are compiled on first import, which takes a fraction of the time of compiling every installed one.
unset PYTHONDONTWRITEBYTECODE

# pip uses one core, and the tests need nearly every pinned package. Install them in two processes, torch first, and
# then compile the slowest imports in the background. The caller's pip command installs any package that fails here.
preinstall_pinned_packages() {
  grep -Ev '^(#|debugpy|ipykernel|jupyter|nbclient|nbformat|pyzmq)' "$root/constraints.txt" | sort -r |
    xargs -n 25 -P 2 "$python" -m pip install --quiet --no-compile --no-deps --disable-pip-version-check || true
  "$python" -c 'import torch._dynamo, torch_geometric, transformers.modeling_utils, matplotlib.figure, pandas' \
    >/dev/null 2>&1 &
}

# Install the package with the extras in $1, unless they are installed from the same requirements.
install_package() {
  local expected stamp_path=$root/.venv/installed-$1
  expected=$(echo "$root" | cat - "$root/pyproject.toml" "$root/constraints.txt" | cksum)
  [ "$(cat "$stamp_path" 2>/dev/null)" = "$expected" ] && return
  if [ ! -x "$python" ]; then
    "${PYTHON:-python3}" "$root/scripts/check_platform.py"
    "${PYTHON:-python3}" -m venv "$root/.venv"
  fi
  echo "Installing into $root/.venv" >&2
  [ "$1" != dev ] || preinstall_pinned_packages
  "$python" -m pip install --quiet --no-compile --constraint "$root/constraints.txt" --editable "$root[$1]"
  echo "$expected" >"$stamp_path"
}

set_up_development() {
  install_package dev
  cd "$root"
}

case "${1-}" in
  test)
    set_up_development
    "$python" -m tests.browser &
    "$python" -m ruff check .
    "$python" -m ruff format --check .
    "$root/.venv/bin/lint-imports" --no-cache --no-logo
    "$python" -m mkdocs build --quiet
    "$python" -m mypy --num-workers auto
    wait $!
    # As in a worker, glibc retains freed memory, so that training steps incur no page faults.
    export MALLOC_MMAP_THRESHOLD_=268435456 MALLOC_TRIM_THRESHOLD_=536870912
    # In file order, so that the gate starts early and does not hold up the end.
    exec "$python" -m pytest --numprocesses auto --maxprocesses 8 --dist loadscope --no-loadscope-reorder "${@:2}"
    ;;
  trials)
    install_package trials
    cd "$root"
    exec "$python" -m pytest -m slow "${@:2}"
    ;;
  accept)
    set_up_development
    exec "$python" -m tests.regression.plan
    ;;
  reference)
    set_up_development
    exec "$python" -m benchmarks.reference "${@:2}"
    ;;
  set-up)
    set_up_development
    # Later commands may be unable to write bytecode. Some of the libraries' files are not valid Python.
    "$python" -W ignore -m compileall -qq -j 0 -x 'site-packages/.*/tests/' "$root/.venv/lib" || true
    ;;
  *)
    install_package llm,api,tune,cluster,conceptnet,tensorboard,metrics
    # An experiment file specifies its own tasks.
    [[ " $* " == *" --config"[\ =]* ]] && exec "$python" -m bench run "$@"
    exec "$python" -m bench run --tasks topic,reply --ablations "$@"
    ;;
esac
