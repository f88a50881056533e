// What the C++ library does not offer. Only this folder calls the operating system: through POSIX, and through
// Linux's own calls where they are faster, unless ONNX_RESUME_PORTABLE is defined.
#pragma once

#include <cstddef>
#include <filesystem>
#include <memory_resource>
#include <string>

#if defined(__linux__) && !defined(ONNX_RESUME_PORTABLE)
#define ONNX_RESUME_LINUX
#endif

namespace onnx_resume::platform {

inline constexpr size_t kHugePage = size_t{2} << 20;

// Memory that suits vector instructions, for std::free.
char* AllocateAligned(size_t size);
// The same, for the blocks of an arena.
std::pmr::memory_resource* AlignedMemory();

// As a shell matches a name. The name itself matches too, whatever characters it has.
bool MatchesGlob(const std::string& glob, const std::string& name);

// The symbol of a shared library, which stays loaded. Null if it has none.
void* LoadSymbol(const std::filesystem::path& library, const char* symbol);

// The loaded library that gives this symbol to all others. Empty if none does.
std::filesystem::path LibraryThatExports(const char* symbol);

void SetVariableIfUnset(const char* name, const char* value);

bool ErrorsGoToTerminal();

// For a process that is ours alone. It sets the C library up for many small objects and many members of archives.
void TuneProcess();

// A limit on the size of files then fails a write, as a full disk does.
void SurviveFileSizeLimit();

}  // namespace onnx_resume::platform
