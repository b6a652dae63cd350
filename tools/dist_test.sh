#!/usr/bin/env bash
# tools/dist_test.sh CONFIG CHECKPOINT PROCESSES [flags of s2anet test]
# For several nodes, set NNODES, NODE_RANK, MASTER_ADDR and PORT on each.
set -euo pipefail
exec "$(dirname "$0")/launch.sh" "${3:?expected CONFIG CHECKPOINT PROCESSES}" test "$1" "$2" "${@:4}"
