#!/usr/bin/env bash
# Builds the mock driver, with the kernels as host code under sanitizers, into the folder $1. A driver that lacks a
# newer symbol goes into $1/old. Does nothing if both are current.
set -euo pipefail
mock=$(cd "$(dirname "$0")" && pwd)
kernels=$mock/../../weightpack-cuda/kernels
mkdir -p "$1/old"
cd "$1"
exec 9>lock
flock 9
stamp=$(cat "$mock"/* "$kernels"/*.cu* | cksum)
[ "$(cat stamp 2>/dev/null)" != "$stamp" ] || exit 0

compile() { g++ -std=c++17 -O2 -g1 -fPIC -fno-strict-aliasing -fno-semantic-interposition -I"$mock" -c "$@"; }
rm -f ./*.o
compile "$mock/simt.cpp"
for source in "$kernels"/*.cu; do
    name=$(basename "$source" .cu)
    {
        printf '#include "kernels.h"\n#include "%s"\n' "$source"
        sed -n 's/^\.visible \.entry \(.*\)($/KERNEL(\1)/p' "$kernels/ptx/$name.ptx"
    } >"$name.cpp"
    # The fibres' stacks are unknown to AddressSanitizer, so it checks the heap and shared memory alone.
    compile -fsanitize=address,alignment,bounds,shift-exponent -fno-sanitize-recover=all --param asan-stack=0 "$name.cpp"
done
compile -O1 "$mock/driver.cpp"
g++ -shared -fsanitize=address,undefined ./*.o -o libcuda.so.1
compile -O0 -DOLD_DRIVER "$mock/driver.cpp" -o old/driver.o
g++ -shared old/driver.o simt.o -o old/libcuda.so.1
echo "$stamp" >stamp
