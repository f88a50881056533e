# clang with libFuzzer and the sanitizers, for `./dev fuzz`. It compiles against the build environment's libraries.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - clang-22=22.1.0
  - compiler-rt22=22.1.0
  - llvm-tools=22.1.0 # names the functions in a report
