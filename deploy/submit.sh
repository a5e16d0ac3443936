#!/usr/bin/env bash
# Trains the scheduling example on the Compose cluster. Needs RAY_AUTH_TOKEN.
# Arguments are passed on to `qfleet train`, and override the settings below.
set -euo pipefail
ray job submit \
    --address "${RAY_API_SERVER_ADDRESS:-http://127.0.0.1:8265}" \
    --working-dir "$(dirname "$0")/../examples/scheduling" \
    --runtime-env-json '{"env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": "30"}}' \
    -- qfleet train workshop.yaml redis.url=redis://redis:6380/0 \
    metrics.host=0.0.0.0 metrics.port=9464 --out /runs/workshop "$@"
