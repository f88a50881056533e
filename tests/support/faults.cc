// Preloaded, it makes the call number FAULT_AT fail as on a full disk, or kills the process in it if FAULT_KILLS is
// set. It counts each write to a file, sync, rename and removal, and lists them in the file FAULT_TRACE.
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <string>

namespace {

std::string PathOf(int descriptor) {
  return std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(descriptor));
}

bool IsDue(const std::string& call) {
  static int calls = 0;
  if (const char* trace = std::getenv("FAULT_TRACE")) {
    const int descriptor = open(trace, O_WRONLY | O_CREAT | O_APPEND, 0666);
    syscall(SYS_write, descriptor, (call + "\n").data(), call.size() + 1);
    close(descriptor);
  }
  const char* due = std::getenv("FAULT_AT");
  return due && ++calls == std::atoi(due);
}

int Fail() {
  if (std::getenv("FAULT_KILLS")) std::raise(SIGKILL);
  errno = ENOSPC;
  return -1;
}

template <typename Function>
Function Real(Function /*own*/, const char* name) {
  return reinterpret_cast<Function>(dlsym(RTLD_NEXT, name));
}

}  // namespace

extern "C" {

ssize_t write(int descriptor, const void* bytes, size_t size) {
  struct stat facts{};
  if (fstat(descriptor, &facts) != 0 || !S_ISREG(facts.st_mode) || !IsDue("write " + PathOf(descriptor)))
    return syscall(SYS_write, descriptor, bytes, size);
  syscall(SYS_write, descriptor, bytes, size / 2);
  return Fail();
}

int fsync(int descriptor) { return IsDue("sync " + PathOf(descriptor)) ? Fail() : Real(fsync, "fsync")(descriptor); }

int rename(const char* from, const char* to) noexcept {
  return IsDue(std::string("rename ") + from) ? Fail() : Real(rename, "rename")(from, to);
}

int remove(const char* path) noexcept {
  return IsDue(std::string("remove ") + path) ? Fail() : Real(remove, "remove")(path);
}
}
