#!/usr/bin/env bash
# tools/dist_train.sh CONFIG PROCESSES [flags of s2anet train]
# For several nodes, set NNODES, NODE_RANK, MASTER_ADDR and PORT on each.
set -euo pipefail
exec "$(dirname "$0")/launch.sh" "${2:?expected CONFIG PROCESSES}" train "$1" "${@:3}"
