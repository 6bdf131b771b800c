# Shared by `run` and `full`. Both start from the root of the repository.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
WORK=$(mktemp -d)
trap 'rm -rf "$WORK"' EXIT

step() { printf '\n== %s (at %d s)\n' "$1" "$SECONDS"; }

# The newest jax needs Python 3.12 or later.
newer_python() {
  for python in python3.12 python3.13 python3.14 "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.1[2-9]*/bin/python; do
    if "$python" -c "import venv" 2>/dev/null; then echo "$python" && return; fi
  done
  echo "No Python 3.12 or later was found. Put one on PATH." >&2 && return 1
}
