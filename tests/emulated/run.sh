#!/usr/bin/env bash
# After install.sh, runs the cross-section on every emulated CPU, two at a time.
# For only one: run.sh max|cortex-a72|Haswell|Nehalem [PYTEST ARGUMENTS]
set -euo pipefail
cd "$(dirname "$0")/../.."

if (($# == 0)); then
    # Each report is printed whole. The old Arm core runs only what dot products would change.
    exec xargs -P 2 -L 1 bash -c '
        report=$(tests/emulated/run.sh "$0" "$@" 2>&1) && failed=0 || failed=1
        printf "== %s\n%s\n" "$0" "$report"
        exit $failed' <<'CPUS'
max
Haswell
Nehalem
cortex-a72 -k "detected or int8_inner or bf16 or threads"
CPUS
fi

cpu=$1
shift

case $cpu in
    max) export EXPECTED_ISAS="neon neon_dot neon_bf16" ;;
    cortex-a72) export EXPECTED_ISAS="neon" ;;
    Haswell) export EXPECTED_ISAS="sse2 avx2" ;;
    Nehalem) export EXPECTED_ISAS="sse2" ;;
    *) echo "run.sh: no instruction sets are listed for the CPU $cpu" >&2; exit 2 ;;
esac

if [[ $EXPECTED_ISAS == neon* ]]; then
    root=$PWD/.emulated/aarch64
    export PYTHONHOME=$root/usr PYTHONPATH=$PWD/.emulated/packages
    # Pointer authentication is slow to emulate, and NumPy's SVE loops are too.
    [[ $cpu != max ]] || cpu=max,pauth=off,sve=off,sme=off
    python=(qemu-aarch64 -cpu "$cpu" -L "$root" "$root/usr/bin/python3")
else
    # qemu would warn at each new thread about features that it lacks.
    python=(qemu-x86_64 -cpu "$cpu,check=off" .venv/bin/python)
fi

unset JITDNN_MAX_ISA
# A fault in generated code is worth a traceback, but no core file.
ulimit -c 0
PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 OPENBLAS_NUM_THREADS=1 exec env -u OPENBLAS_CORETYPE \
    "${python[@]}" -m pytest -q -p no:cacheprovider tests/emulated/cross_section.py "$@"
