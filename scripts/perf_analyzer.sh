#!/usr/bin/env bash
# Runs Triton's perf_analyzer against a Carpool server on loopback: gRPC, a gRPC stream, and HTTP.
#
#   scripts/perf_analyzer.sh [MODEL_FILE [PERF_ANALYZER_FLAG...]]
#
# Without a model it serves the bundled digits classifier. It needs x86-64 Linux and micromamba.
# perf_analyzer is built for glibc 2.38, so it starts through a loader that is installed beside it.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-$root/.venv/bin/python}
tools=$root/build/perf_analyzer
model=${1:-$root/examples/digits/model.onnx}

if [ ! -d "$tools/runtime" ]; then
    micromamba create --quiet --yes --prefix "$tools/runtime" --channel conda-forge \
        sysroot_linux-64=2.39 libstdcxx libgcc zlib
fi
if [ ! -d "$tools/wheel" ]; then
    "$python" -m pip install --quiet --no-deps --only-binary :all: --python-version 3.12 \
        --platform manylinux_2_39_x86_64 --platform manylinux_2_38_x86_64 \
        --target "$tools/wheel" perf-analyzer==2.60.0
fi
glibc=$tools/runtime/x86_64-conda-linux-gnu/sysroot/lib64

banner=$(mktemp)
"$python" -m carpool_server serve "model=$model" --host 127.0.0.1 --port 0 --http-port 0 >"$banner" &
server=$!
trap 'kill $server; wait $server; rm "$banner"' EXIT
until grep -q 'HTTP on' "$banner"; do kill -0 $server; sleep 0.1; done
grep 'The transport is' "$banner"
grpc=$(grep -oP 'gRPC on \K\S+' "$banner")
http=$(grep -oP 'HTTP on http://\K[^\s/]+' "$banner")
curl --silent --show-error --fail --retry 6 --noproxy '*' "http://$http/v2/health/ready"

measure() {
    echo "== perf_analyzer $*"
    # Any three windows count as stable, since this checks that a run completes.
    timeout 60 "$glibc/ld-linux-x86-64.so.2" --library-path "$glibc:$tools/runtime/lib" \
        "$tools/wheel/perf_analyzer/bin/perf_analyzer" -m model --concurrency-range 8 \
        --measurement-interval 500 --stability-percentage 999 "$@"
}
measure -i grpc -u "$grpc" "${@:2}"
measure -i grpc -u "$grpc" --streaming --async "${@:2}"
measure -i http -u "$http" "${@:2}"
