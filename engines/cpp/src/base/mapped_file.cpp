#include "base/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "base/error.h"

namespace weightcast {

MappedFile::MappedFile(const std::string& path) {
  // O_NONBLOCK keeps a named pipe from hanging the open.
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) fail(path, ": ", std::strerror(errno));
  struct stat status = {};
  const bool regular = fstat(descriptor, &status) == 0 && S_ISREG(status.st_mode);
  size_ = regular ? size_t(status.st_size) : 0;
  if (size_) data_ = mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, descriptor, 0);
  const int cause = errno;
  close(descriptor);
  if (!regular) fail(path, ": not a regular file");
  if (data_ == MAP_FAILED) fail(path, ": cannot be mapped: ", std::strerror(cause));
#ifdef MADV_HUGEPAGE
  madvise(data_, size_, MADV_HUGEPAGE);  // Only a hint, which not every file system takes.
#endif
}

void MappedFile::preload() const {
  const auto page = size_t(sysconf(_SC_PAGESIZE));
  if (size_ / page > size_t(sysconf(_SC_PHYS_PAGES)) / 2) return;
  for (size_t at = 0; at < size_; at += page) static_cast<void>(char(static_cast<const volatile char*>(data_)[at]));
}

MappedFile::~MappedFile() {
  if (data_) munmap(data_, size_);
}

}  // namespace weightcast
