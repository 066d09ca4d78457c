#!/usr/bin/env bash
# Installs qemu-user, and unpacks an AArch64 Python with jitdnn's dependencies into .emulated/.
# Needs Debian or a derivative on x86-64. Only qemu-user is installed system-wide.
set -euo pipefail
cd "$(dirname "$0")/../.."
home=$PWD/.emulated
root=$home/aarch64

if ! command -v qemu-aarch64 >/dev/null || ! command -v qemu-x86_64 >/dev/null; then
    as_root=()
    ((EUID == 0)) || as_root=(sudo)
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get install -qq --no-install-recommends qemu-user
fi

if [[ ! -d $root ]]; then
    # With its own lists and an empty status, apt fetches all dependencies and changes nothing.
    apt=$home/apt
    rm -rf "$apt"
    mkdir -p "$apt"/{lists/partial,archives/partial,root}
    touch "$apt/status"
    options=(
        -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User="$(id -un)"
        -o Dir::State::Lists="$apt/lists" -o Dir::State::Status="$apt/status"
        -o Dir::Cache="$apt" -o Dir::Cache::Archives="$apt/archives" -o Debug::NoLocking=true
    )
    apt-get "${options[@]}" update
    apt-get "${options[@]}" install --download-only --no-install-recommends python3 libstdc++6
    for package in "$apt"/archives/*.deb; do
        dpkg-deb --extract "$package" "$apt/root"
    done
    [[ -e $apt/root/lib ]] || ln -s usr/lib "$apt/root/lib"
    .venv/bin/python -m compileall -qq "$apt"/root/usr/lib/python3.* || true
    mv "$apt/root" "$root"
    rm -rf "$apt"
fi

# The versions that the native tests use.
wanted=$(.venv/bin/python - <<'PYTHON'
import re, tomllib
from importlib.metadata import version

with open("pyproject.toml", "rb") as file:
    needs = tomllib.load(file)["project"]["dependencies"]
for need in *needs, "hypothesis", "pytest":
    name = re.match(r"[\w.-]+", need)[0]
    print(f"{name}=={version(name)}")
PYTHON
)
if [[ $wanted != "$(cat "$home/packages/requirements.txt" 2>/dev/null)" ]]; then
    rm -rf "$home/packages"
    python=$(readlink "$root/usr/bin/python3")
    .venv/bin/python -m pip install --quiet --disable-pip-version-check --root-user-action ignore \
        --target "$home/packages" --python-version "${python#python}" --only-binary :all: \
        --platform manylinux2014_aarch64 --platform=manylinux_2_{27,28}_aarch64 \
        --requirement <(echo "$wanted")
    echo "$wanted" >"$home/packages/requirements.txt"
fi

# Leaves bytecode behind, which would take an emulator half a minute to compile.
env -u PYTHONDONTWRITEBYTECODE EXPECTED_ISAS=none \
    .venv/bin/pytest --collect-only -qqq tests/emulated/cross_section.py
