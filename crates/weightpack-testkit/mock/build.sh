#!/usr/bin/env bash
# Builds the mock driver, with the kernels as host code under sanitizers, into the folder $1. A driver that lacks a
# newer symbol goes into $1/old. A kernel file named FAMILY_*.cu also gets the intrinsics in FAMILY.h, if that exists.
set -euo pipefail
mock=$(cd "$(dirname "$0")" && pwd)
kernels=$mock/../../weightpack-cuda/kernels
mkdir -p "$1/old"
cd "$1"
exec 9>lock
flock 9

objects=()
# Compiles the source $2 to $1.o with the flags that follow, unless nothing that it includes has changed.
compile() {
    local name=$1 stamp
    shift
    set -- -std=c++17 -O2 -g1 -fPIC -fno-strict-aliasing -fno-semantic-interposition -I"$mock" "$@"
    objects+=("$name.o")
    stamp=$({ echo "$@"; g++ -E "$@"; } | cksum)
    [ "$(cat "$name.stamp" 2>/dev/null)" != "$stamp" ] || return 0
    g++ -c "$@" -o "$name.o"
    echo "$stamp" >"$name.stamp"
}

everything=$(cat "$mock"/* "$kernels"/*.cu* "$kernels"/ptx/* | cksum)
[ "$(cat stamp 2>/dev/null)" != "$everything" ] || exit 0
rm -f stamp
compile old/driver "$mock/driver.cpp" -O0 -DOLD_DRIVER
objects=()
compile simt "$mock/simt.cpp"
compile driver "$mock/driver.cpp" -O1
for source in "$kernels"/*.cu; do
    name=$(basename "$source" .cu)
    {
        echo '#include "kernels.h"'
        [ ! -f "$mock/${name%%_*}.h" ] || echo "#include \"${name%%_*}.h\""
        echo "#include \"$source\""
        sed -n 's/^\.visible \.entry \(.*\)($/KERNEL(\1)/p' "$kernels/ptx/$name.ptx"
    } >"$name.cpp"
    # The fibres' stacks are unknown to AddressSanitizer, so it checks the heap and shared memory alone.
    compile "$name" "$name.cpp" -fsanitize=address,alignment,bounds,shift-exponent -fno-sanitize-recover=all --param asan-stack=0
done
g++ -shared -fsanitize=address,undefined "${objects[@]}" -o libcuda.so.1
g++ -shared old/driver.o simt.o -o old/libcuda.so.1
echo "$everything" >stamp
