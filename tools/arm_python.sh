#!/usr/bin/env bash
# Makes FOLDER/bin/python an aarch64 Python that qemu runs, with tpose's dependencies and any other
# PACKAGEs. It needs Debian 12 on x86-64, takes everything from the sources that apt and pip already
# have, and changes nothing outside FOLDER.
#
#     PYTHON=python3 tools/arm_python.sh FOLDER PACKAGE...
set -euo pipefail
folder=$(realpath -m "$1")
shift
root=$folder/root

# Unpacks Debian packages of one architecture, with all that they depend on.
unpack() {
    local state=$folder/apt
    mkdir -p "$state/lists/partial" "$state/archives/partial"
    local apt=(apt-get -qq -o "APT::Architecture=$1" -o "APT::Architectures=$1"
        -o "Dir::State::lists=$state/lists" -o Dir::State::status=/dev/null -o "Dir::Cache=$state"
        -o Debug::NoLocking=1 -o APT::Sandbox::User="$(id -un)")
    "${apt[@]}" update
    "${apt[@]}" install --download-only --no-install-recommends "${@:2}"
    for package in "$state"/archives/*.deb; do dpkg-deb --extract "$package" "$root"; done
    rm -r "$state"
}
unpack amd64 qemu-user-static
find "$root/usr/bin" -name 'qemu-*' ! -name qemu-aarch64-static -delete
unpack arm64 python3 libstdc++6

# qemu looks for each file under the root first. LLVM would otherwise read the host's processor here.
mkdir -p "$root/proc" "$folder/bin"
printf '%s\t: %s\n' processor 0 Features 'fp asimd aes pmull sha1 sha2 crc32 atomics fphp asimdhp' \
    'CPU implementer' 0x41 'CPU part' 0xd0c > "$root/proc/cpuinfo"

# This script is Python's sys.executable, so child processes are emulated too, without binfmt_misc.
cat > "$folder/bin/python" <<SCRIPT
#!/bin/sh
exec "$root/usr/bin/qemu-aarch64-static" -cpu neoverse-n1 -L "$root" -0 "$folder/bin/python" \\
    "$root/usr/bin/python3" "\$@"
SCRIPT
chmod +x "$folder/bin/python"
echo "home = $root/usr/bin" > "$folder/pyvenv.cfg"

version=$("$folder/bin/python" -c 'import sys; print(*sys.version_info[:2], sep=".")')
"$PYTHON" -c 'import tomllib
print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' |
    "$PYTHON" -m pip install --quiet --target "$folder/lib/python$version/site-packages" \
        --only-binary :all: --python-version "$version" \
        --platform=manylinux{2014,_2_{17..36}}_aarch64 --requirement /dev/stdin "$@"
