#!/usr/bin/env bash
# Usage: install_test.sh BUILD LIBDIR, with CC, CXX, CMAKE and PKG_CONFIG set.
#
# Installs the library, then builds and runs both consumers as a user would.
set -euo pipefail
build=$1 libdir=$2
examples=$(realpath "$(dirname "$0")/../../../examples")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

fail() {
  echo "FAILED: $*" >&2
  exit 1
}

# The prefix is moved, to show that no installed file depends on where it was put.
DESTDIR='' "$CMAKE" --install "$build" --prefix "$scratch/staging" --component library
mv staging prefix
prefix=$scratch/prefix
mkdir c cpp
cp "$examples"/c/{CMakeLists.txt,train.c,table.toml} c
cp "$examples"/cpp/{CMakeLists.txt,train.cc,collection.cc} cpp

"$CMAKE" -S cpp -B cpp/build -DCMAKE_PREFIX_PATH="$prefix"
"$CMAKE" -S c -B c/build -DCMAKE_PREFIX_PATH="$prefix" -DCMAKE_DISABLE_FIND_PACKAGE_absl=ON \
  --no-warn-unused-cli
"$CMAKE" --build cpp/build
"$CMAKE" --build c/build

export PKG_CONFIG_PATH=$prefix/$libdir/pkgconfig${PKG_CONFIG_PATH:+:$PKG_CONFIG_PATH}
read -ra cpp_flags < <("$PKG_CONFIG" --cflags --libs embertier)
read -ra c_flags < <("$PKG_CONFIG" --cflags --libs embertier-c)
"$CXX" -std=c++20 cpp/train.cc "${cpp_flags[@]}" -Wl,-rpath,"$prefix/$libdir" -o cpp/train
"$CC" c/train.c "${c_flags[@]}" -Wl,-rpath,"$prefix/$libdir" -o c/train

# The manual's C++ compiles, and its C program runs.
blocks() { sed -n "/^\`\`\`$1\$/,/^\`\`\`\$/{/^\`/d;p}" "$examples"/../docs/*.md; }
blocks cpp > manual.cc
blocks c > manual.c
[[ -s manual.cc ]] || fail "the manual has no C++"
"$CXX" -std=c++20 -shared -fPIC manual.cc "${cpp_flags[@]}" -Wl,--no-undefined -o manual.so
"$CC" manual.c "${c_flags[@]}" -Wl,-rpath,"$prefix/$libdir" -o manual
./manual

# In each language, the second program resumes from the first one's commit.
{ cpp/build/train cpp/data && cpp/train cpp/data; } | tee cpp.txt
{ c/build/train c/table.toml && c/train c/table.toml; } | tee c.txt

diff <(grep '^step' cpp.txt) <(grep '^step' c.txt) || fail "C and C++ disagree"
grep -q '^step 160: ' cpp.txt || fail "the second run did not resume"
grep -Eq '^8192 rows; [1-9][0-9]* reads from SSD' cpp.txt || fail "the SSD tier was not used"
awk '/^step/ { if (seen++ && $4 >= last) exit 1; last = $4 }' cpp.txt || fail "the loss did not fall"

{ cpp/build/collection cpp/tables && cpp/build/collection cpp/tables; } | tee collection.txt
grep -q '^step 240: loss 0\.0' collection.txt || fail "the collection did not resume and learn"
grep -q '^user: 20000 rows' collection.txt || fail "the collection lost rows"
