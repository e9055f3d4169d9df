#!/usr/bin/env bash
# Cargo starts programs through this. In a test program's report, it turns the tests that skipped themselves from
# passed into skipped. They add a line, "NAME: REASON", to the file that WEIGHTPACK_TEST_SKIPS names.
set -euo pipefail
# Behind a runner, rustdoc leaves out this variable, which gives each example a process of its own.
[[ $1 != */rustdoctest* ]] || export RUSTDOC_DOCTEST_BIN_PATH=$1
# Anything but a test program runs as it is.
[[ $1 =~ (^|/)deps/[^/]+$ ]] || exec "$@"

source "$(dirname "$0")/no-clouds.sh"

# Notes of distant differences stay out of the developer's home.
export XDG_STATE_HOME=${1%/*}/state

WEIGHTPACK_TEST_SKIPS=$(mktemp)
export WEIGHTPACK_TEST_SKIPS
trap 'rm -f "$WEIGHTPACK_TEST_SKIPS"' EXIT

one_test='^test ([^ ]+) \.\.\. ok$'
totals='^(test result: [A-Za-z]+\.) ([0-9]+) passed; (.*)$'
"$@" | while IFS= read -r line || [[ -n $line ]]; do
    if [[ $line =~ $one_test ]] && grep -q "^${BASH_REMATCH[1]}: " "$WEIGHTPACK_TEST_SKIPS"; then
        line="test ${BASH_REMATCH[1]} ... skipped"
    elif [[ $line =~ $totals && -s $WEIGHTPACK_TEST_SKIPS ]]; then
        # A test may give up on several of its cases, and counts once.
        skips=$(sort -u -k1,1 "$WEIGHTPACK_TEST_SKIPS" | sed 's/^/skipped /')
        count=$(($(wc -l <<<"$skips")))
        line="$skips"$'\n'"${BASH_REMATCH[1]} $((BASH_REMATCH[2] - count)) passed; $count skipped; ${BASH_REMATCH[3]}"
    fi
    printf '%s\n' "$line"
done
