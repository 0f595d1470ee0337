#!/usr/bin/env bash
# Usage: symbols_test.sh NM LIBRARY
set -euo pipefail
export LC_ALL=C
here=$(dirname "$0")

# Parameters and ABI tags are cut, since they spell out the standard library's and Abseil's version.
exported=$("$1" --dynamic --defined-only --demangle "$2" |
  sed -E 's/^[0-9a-f]+ . //; s/(\[abi:|\().*//' | sort -u)
if ! diff "$here/symbols.txt" - <<< "$exported"; then
  echo "A name after < is gone, which breaks programs. A name after > has leaked, or is new API:"
  echo "then add it to tests/api/c/symbols.txt."
  exit 1
fi

declared=$(grep -ohP '^EMBERTIER_(C_)?API [^(]*?\K\w+(?=\()' "$here"/../../../include/embertier/*.h)
for name in $declared; do
  if ! grep -Eqx "(embertier::)?$name" <<< "$exported"; then
    echo "$name is in a public header, but not exported; add it to cmake/exports.map."
    exit 1
  fi
done
