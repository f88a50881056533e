#!/usr/bin/env bash
# fuzz.sh BUILD_TOOLS CLANG_TOOLS SECONDS [TARGET...] builds the fuzzer in build/fuzz and runs it on each target.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
tools=$1 clang=$2 seconds=$3
shift 3
folder=$root/build/fuzz
jobs=$(getconf _NPROCESSORS_ONLN)
export PATH=$clang/bin:$tools/bin:$PATH

if [[ ! -e $folder/build.ninja ]]; then
  gcc=$(dirname "$("$tools/bin/g++" -print-libgcc-file-name)")
  flags="--gcc-install-dir=$gcc --sysroot=$("$tools/bin/g++" -print-sysroot) -isystem $tools/include -w -gline-tables-only"
  flags+=" --ld-path=$("$tools/bin/g++" -print-prog-name=ld)"
  flags+=" -fsanitize=fuzzer-no-link,address,undefined,float-cast-overflow -fno-sanitize=vptr,function"
  flags+=" -fno-sanitize-recover=all -DFUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION"
  # Abseil's headers must lay out and name things as its library does, which GCC built without a sanitizer.
  flags+=" -DNDEBUG_SANITIZER -fclang-abi-compat=17"
  cmake --fresh --log-level=WARNING -S "$root" -B "$folder" -G Ninja -DONNX_RESUME_FUZZ=ON -DCMAKE_BUILD_TYPE=Release \
    -DCMAKE_PREFIX_PATH="$tools" -DCMAKE_C_COMPILER="$tools/bin/gcc" -DCMAKE_CXX_COMPILER="$clang/bin/clang++-22" \
    -DCMAKE_CXX_FLAGS="$flags" -DCMAKE_EXE_LINKER_FLAGS="-L$tools/lib -Wl,-rpath,$tools/lib"
fi
ninja -C "$folder" -j "$jobs" fuzz

[[ $# -gt 0 ]] || set -- $(ls "$root/tests/fuzz/corpus")
export root folder seconds ASAN_OPTIONS=detect_container_overflow=0 UBSAN_OPTIONS=print_stacktrace=1
printf '%s\n' "$@" | xargs -P "$jobs" -I TARGET bash -c '
  mkdir -p "$folder/corpus/TARGET"
  if ONNX_RESUME_FUZZ=TARGET "$folder/bin/fuzz" -max_total_time="$seconds" -timeout=10 -malloc_limit_mb=512 \
    -artifact_prefix="$folder/found-TARGET-" "$folder/corpus/TARGET" "$root/tests/fuzz/corpus/TARGET" >"$folder/TARGET.log" 2>&1
  then echo "TARGET: $(grep -a ^Done "$folder/TARGET.log")"
  else echo "TARGET: a finding; see $folder/TARGET.log" && false
  fi'
