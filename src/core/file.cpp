#include "core/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

#include "core/check.h"

namespace halfbyte {
namespace {

std::string reason(int code) { return std::generic_category().message(code); }

}  // namespace

InputFile::InputFile(std::filesystem::path path)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC)) {
  if (descriptor_ < 0) refuse(path_.string(), ": cannot read it: ", reason(errno));
  struct stat status{};
  if (fstat(descriptor_, &status) != 0 || !S_ISREG(status.st_mode)) {
    close(descriptor_);
    refuse(path_.string(), ": cannot read it: ", reason(S_ISDIR(status.st_mode) ? EISDIR : ENOTSUP));
  }
  size_ = static_cast<std::size_t>(status.st_size);
  modified_ = status.st_mtim;
}

InputFile::~InputFile() { close(descriptor_); }

void InputFile::read(std::size_t first, std::span<std::byte> out) const {
  while (!out.empty()) {
    const ssize_t count = pread(descriptor_, out.data(), out.size(), static_cast<off_t>(first));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) refuse(path_.string(), ": cannot read it: ", reason(errno));
    if (count == 0) break;
    first += static_cast<std::size_t>(count);
    out = out.subspan(static_cast<std::size_t>(count));
  }
  struct stat status{};
  if (!out.empty() || fstat(descriptor_, &status) != 0 || std::cmp_not_equal(status.st_size, size_) ||
      status.st_mtim.tv_sec != modified_.tv_sec || status.st_mtim.tv_nsec != modified_.tv_nsec) {
    refuse(path_.string(), " changed while it was being read; try again once it is whole");
  }
}

std::string InputFile::text(std::size_t first, std::size_t count) const {
  std::string result(count, '\0');
  read(first, std::as_writable_bytes(std::span(result)));
  return result;
}

AtomicFile::AtomicFile(std::filesystem::path path)
    : path_(std::move(path)),
      partial_(path_.string() + ".partial"),
      descriptor_(open(partial_.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0) fail();
}

AtomicFile::~AtomicFile() {
  if (descriptor_ < 0) return;
  close(descriptor_);
  unlink(partial_.c_str());
}

void AtomicFile::write(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(descriptor_, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) fail();
    if (written > 0) bytes = bytes.subspan(static_cast<std::size_t>(written));
  }
}

void AtomicFile::commit() {
  if (fsync(descriptor_) != 0 || rename(partial_.c_str(), path_.c_str()) != 0) fail();
  close(std::exchange(descriptor_, -1));
  const int folder = open(std::filesystem::absolute(path_).parent_path().c_str(), O_RDONLY | O_CLOEXEC);
  if (folder < 0) return;
  fsync(folder);  // Makes the new name durable, where the file system supports that.
  close(folder);
}

void AtomicFile::fail() const {
  const int code = errno;
  refuse(path_.string(), ": cannot write it: ", reason(code),
         code == ENOSPC || code == EDQUOT ? "; free some space on that disk" : "");
}

std::string read_text(const std::filesystem::path& path, std::size_t most_bytes) {
  const InputFile file(path);
  require(file.size() <= most_bytes, path.string(), ": its ", file.size(), " bytes are over the limit of ",
          most_bytes);
  return file.text(0, file.size());
}

void write_text(const std::filesystem::path& path, std::string_view text) {
  AtomicFile file(path);
  file.write(std::as_bytes(std::span(text)));
  file.commit();
}

void make_folder(const std::filesystem::path& path) {
  std::error_code error;
  std::filesystem::create_directories(path, error);
  require(!error, path.string(), ": cannot make this folder: ", error.message());
}

}  // namespace halfbyte
