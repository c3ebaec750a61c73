#!/usr/bin/env bash
# Runs `moe-plugin check` with this checkout's GPU tests as further parts. It installs nothing.
set -euo pipefail

scripts=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
# Naming an interpreter keeps environment.sh from making .venv.
[[ -n ${PYTHON:-} || ! -x $scripts/../.venv/bin/python ]] || PYTHON=$scripts/../.venv/bin/python
PYTHON=${PYTHON:-python3}
# shellcheck source=scripts/environment.sh
source "$scripts/environment.sh"
if ! "$PYTHON" -c 'import importlib.util as u; assert u.find_spec("torch")' 2>/dev/null; then
  echo "error: $PYTHON has no PyTorch; set PYTHON to an interpreter that has." >&2
  exit 2
fi
exec "$PYTHON" -P -m scripts.gpu_check "$@"
