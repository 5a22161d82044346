#!/usr/bin/env bash
# Serves a model from a prefiller and a decoder behind vllm-router, all on loopback, until Ctrl-C.
#
#   examples/disaggregated.sh [MODEL [flags for both servers...]]
#
# It needs rollick, vllm-router and curl on PATH. The router takes PORT (8000), and the servers and
# the router's metrics the next three ports.
set -euo pipefail

model=${1:-HuggingFaceTB/SmolLM2-135M-Instruct}
port=${PORT:-8000}
router=http://127.0.0.1:$port
prefiller=http://127.0.0.1:$((port + 1))
decoder=http://127.0.0.1:$((port + 2))

pids=()
trap 'kill "${pids[@]}" 2>/dev/null || true; wait' EXIT
trap exit INT TERM

start() {
  "$@" &
  pids+=($!)
}

await() {
  until curl -sf -o /dev/null "$1/v1/models"; do
    for pid in "${pids[@]}"; do
      kill -0 "$pid" 2>/dev/null || exit 1
    done
    sleep 0.2
  done
}

for url in "$prefiller" "$decoder"; do
  start rollick serve "$model" --port "${url##*:}" --kv-port 0 "${@:2}"
  await "$url"
done
start vllm-router --vllm-pd-disaggregation --prefill "$prefiller" --decode "$decoder" \
  --host 127.0.0.1 --port "$port" --worker-startup-check-interval 1 \
  --prometheus-host 127.0.0.1 --prometheus-port $((port + 3))
await "$router"

curl -sS --fail-with-body "$router/v1/completions" -H 'Content-Type: application/json' \
  -d '{"prompt": "The capital of France is", "max_tokens": 8, "temperature": 0}'
echo
curl -sS "$decoder/metrics" | grep '^vllm:external_prefix_cache_hits_total'
echo "Serving on $router. Ctrl-C stops all three."
wait -n
