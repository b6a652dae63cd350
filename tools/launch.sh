#!/usr/bin/env bash
# tools/launch.sh PROCESSES COMMAND [flags]: run an s2anet command under torch.distributed.
set -euo pipefail
exec "${PYTHON:-python}" -m torch.distributed.run --nproc-per-node "$1" \
  --nnodes "${NNODES:-1}" --node-rank "${NODE_RANK:-0}" \
  --master-addr "${MASTER_ADDR:-127.0.0.1}" --master-port "${PORT:-29500}" \
  -m s2anet "${@:2}"
