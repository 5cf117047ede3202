#!/bin/sh
# Runs a command where only the loopback address exists, because Ray and tinker-cookbook try other hosts.
set -eu
export HF_HUB_OFFLINE=1 RAY_USAGE_STATS_ENABLED=0 TINKER_TELEMETRY=0 MLFLOW_DISABLE_TELEMETRY=true
[ "$(id -u)" = 0 ] && as_root= || as_root=--map-root-user
exec unshare --net $as_root sh -c 'ip link set lo up && exec "$@"' sh "$@"
