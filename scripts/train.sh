#!/usr/bin/env bash
# Runs `moe-plugin launch` from this checkout, which it first installs into .venv unless PYTHON is set.
set -euo pipefail

if [[ $# -eq 0 || $1 == -h || $1 == --help ]]; then
  echo "usage: scripts/train.sh CONFIG [section.key=value ...]" >&2
  echo "It starts one rank per GPU. For other numbers and more nodes, see docs/deployment.md." >&2
  exit 2
fi
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
exec "$PYTHON" -m moe_plugin launch "$@"
