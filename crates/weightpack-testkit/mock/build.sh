#!/usr/bin/env bash
# Builds the mock driver, with the kernels as host code under sanitizers, into the folder $1. A driver that lacks a
# newer symbol goes into $1/old. A kernel file named FAMILY_*.cu also gets the intrinsics in FAMILY.h, if that exists.
#
# With `fuzz` as $2, the kernels also count their branches for libFuzzer, and the fuzz target supplies the run-time.
set -euo pipefail
mock=$(cd "$(dirname "$0")" && pwd)
kernels=$mock/../../weightpack-cuda/kernels
mkdir -p "$1/old"
cd "$1"
exec 9>lock
flock 9

# The fibres' stacks are unknown to AddressSanitizer, so it checks the heap and shared memory alone.
if [ "${2:-}" = fuzz ]; then
    cxx=clang++ runtime=()
    checks=(-O1 -mllvm -asan-stack=0 -fsanitize-trap=undefined -fsanitize-coverage=inline-8bit-counters,pc-table)
else
    cxx=g++ runtime=(-fsanitize=address,undefined)
    # Without `bounds-strict`, an array that ends its struct is not checked.
    checks=(--param asan-stack=0 -fsanitize=bounds-strict -fno-sanitize-recover=all)
fi

objects=()
# Compiles the source $2 to $1.o with the flags that follow, unless nothing that it includes has changed.
compile() {
    local name=$1 stamp
    shift
    set -- -std=c++17 -O2 -g1 -fPIC -fno-strict-aliasing -fno-semantic-interposition -I"$mock" "$@"
    objects+=("$name.o")
    stamp=$({ echo "$@"; $cxx -E "$@"; } | cksum)
    [ "$(cat "$name.stamp" 2>/dev/null)" != "$stamp" ] || return 0
    $cxx -Wno-psabi -c "$@" -o "$name.o"
    echo "$stamp" >"$name.stamp"
}

everything=$(cat "$mock"/* "$kernels"/*.cu* "$kernels"/ptx/* | cksum)
[ "$(cat stamp 2>/dev/null)" != "$everything" ] || exit 0
rm -f stamp
compile old/driver "$mock/driver.cpp" -O0 -DOLD_DRIVER
objects=()
compile simt "$mock/simt.cpp"
compile driver "$mock/driver.cpp" -O1
sanitize=(-fsanitize=address,alignment,bounds,shift-exponent "${checks[@]}")
compile tile "$mock/tile.cpp" "${sanitize[@]}"
for source in "$kernels"/*.cu; do
    name=$(basename "$source" .cu)
    {
        echo '#include "kernels.h"'
        [ ! -f "$mock/${name%%_*}.h" ] || echo "#include \"${name%%_*}.h\""
        echo "#include \"$source\""
        sed -n 's/^\.visible \.entry \(.*\)($/KERNEL(\1)/p' "$kernels/ptx/$name.ptx"
    } >"$name.cpp"
    compile "$name" "$name.cpp" "${sanitize[@]}"
done
$cxx -shared "${runtime[@]}" "${objects[@]}" -o libcuda.so.1
$cxx -shared old/driver.o simt.o -o old/libcuda.so.1
echo "$everything" >stamp
