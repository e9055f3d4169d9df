#!/usr/bin/env bash
# Runs cargo for another target, and first sets up what that needs.
#
#     scripts/cross-target.sh x86_64-unknown-linux-musl build --release
#     scripts/cross-target.sh aarch64-unknown-linux-gnu test -p weightpack-zstd     # under QEMU
#     scripts/cross-target.sh aarch64-apple-darwin clippy -p weightpack-cli         # macOS and Windows: types only
#
# The standard library comes from rustup if it can. If not, it is built once from conda-forge's rust-src and
# kept in ~/.cache/weightpack. A missing C compiler or emulator is installed with apt-get.
set -euo pipefail

if (($# < 2)); then
    echo "usage: $0 TARGET CARGO-COMMAND [ARGUMENT...]" >&2
    exit 2
fi
target=$1 command=$2
shift 2
host=$(rustc -vV | sed -n 's/^host: //p')
version=$(rustc -vV | sed -n 's/^release: //p')
cache=${XDG_CACHE_HOME:-$HOME/.cache}/weightpack/rust-$version
sysroot=$cache/$target
name=${target//-/_}

# need PROGRAM PACKAGE...
need() {
    command -v "$1" >/dev/null && return
    if ((EUID != 0)) || ! command -v apt-get >/dev/null; then
        echo "$0: $1 is missing; on Debian, install ${*:2}" >&2
        exit 1
    fi
    local apt=(apt-get -qq -o DPkg::Lock::Timeout=300)
    "${apt[@]}" update >&2
    DEBIAN_FRONTEND=noninteractive "${apt[@]}" install -y --no-install-recommends "${@:2}" >&2
}

# A setting for ring's library takes the place of its build script, which would compile C.
ring_without_c() {
    echo "target.$target.ring_core_$(cargo pkgid ring | sed 's/.*@//; s/\./_/g')_.rustc-link-lib=[]"
}

# What rustup's musl target ships beside the standard library: musl itself, start files and an unwinder.
add_musl_runtime() {
    local unwind=$1/src/llvm-project/libunwind runtime=$2/self-contained
    mkdir -p "$runtime"
    cp /usr/lib/x86_64-linux-musl/{libc.a,*crt*.o} "$runtime"
    for file in crtbegin.o crtbeginS.o crtend.o crtendS.o; do
        cp "$(gcc -print-file-name=$file)" "$runtime"
    done
    (
        cd "$3"
        flags=(-c -O2 -fPIC -funwind-tables -DNDEBUG -D_LIBUNWIND_IS_NATIVE_ONLY -w -I"$unwind/include")
        musl-gcc "${flags[@]}" "$unwind"/src/UnwindLevel1*.c "$unwind"/src/*.S
        musl-gcc "${flags[@]}" -fno-exceptions -fno-rtti "$unwind/src/libunwind.cpp"
        ar rcs "$runtime/libunwind.a" ./*.o
    )
}

build_sysroot() {
    local source=$cache/source/lib/rustlib/src/rust work=$cache/work
    local libraries=$work/sysroot/lib/rustlib/$target/lib
    if ! command -v micromamba >/dev/null; then
        echo "$0: rustup cannot add $target, and there is no micromamba to fetch rust-src with" >&2
        exit 1
    fi
    echo "Building the standard library for $target" >&2
    [[ -d $source ]] || micromamba create -q -y -p "$cache/source" -c conda-forge --no-deps "rust-src=$version" >&2
    rm -rf "$work"
    mkdir -p "$libraries"
    [[ $target != *-musl ]] || add_musl_runtime "$source" "$libraries" "$work"
    RUSTC_BOOTSTRAP=1 RUSTFLAGS="-Zforce-unstable-if-unmarked -Cembed-bitcode=yes --cap-lints=warn" \
        cargo build -q --release --locked --manifest-path "$source/library/sysroot/Cargo.toml" \
        --features backtrace,panic-unwind --target "$target" --target-dir "$work/target" >&2
    cp "$work/target/$target"/release/deps/*.rlib "$libraries"
    mv "$work/sysroot" "$sysroot"
    rm -rf "$work"
}

case $target in
"$host") ;;
x86_64-unknown-linux-musl)
    need musl-gcc musl-tools
    export "CC_$name=musl-gcc"
    ;;
aarch64-unknown-linux-gnu)
    if [[ $command =~ ^(check|clippy)$ ]]; then
        # Types alone need no C compiler.
        set -- --config "$(ring_without_c)" "$@"
    else
        need aarch64-linux-gnu-gcc gcc-aarch64-linux-gnu libc6-dev-arm64-cross
    fi
    export "CARGO_TARGET_${name^^}_LINKER=aarch64-linux-gnu-gcc"
    if [[ $command =~ ^(run|test|bench)$ ]]; then
        need qemu-aarch64 qemu-user
        export "CARGO_TARGET_${name^^}_RUNNER=qemu-aarch64 -L /usr/aarch64-linux-gnu"
    fi
    ;;
*-apple-darwin | *-pc-windows-msvc)
    if [[ ! $command =~ ^(check|clippy)$ ]]; then
        echo "$0: linking for $target needs its SDK, so the command must be check or clippy" >&2
        exit 2
    fi
    [[ -d $(rustc --print sysroot)/lib/rustlib/$target ]] || rustup target add "$target"
    set -- --config "$(ring_without_c)" "$@"
    ;;
*)
    echo "$0: the target must be $host, x86_64-unknown-linux-musl, aarch64-unknown-linux-gnu, or macOS or MSVC" >&2
    exit 2
    ;;
esac

if [[ ! -d $(rustc --print sysroot)/lib/rustlib/$target ]]; then
    if [[ -d $sysroot ]] || ! timeout 120 rustup target add "$target" 2>/dev/null; then
        mkdir -p "$cache"
        (
            flock 9
            [[ -d $sysroot ]] || build_sysroot
        ) 9>"$cache/lock"
        # With --target, these flags reach neither build scripts nor procedural macros.
        export RUSTFLAGS="${RUSTFLAGS:-} --sysroot=$sysroot" RUSTDOCFLAGS="${RUSTDOCFLAGS:-} --sysroot=$sysroot"
    fi
fi
exec cargo "$command" --target "$target" "$@"
