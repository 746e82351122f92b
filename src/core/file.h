#pragma once

#include <cstddef>
#include <ctime>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>

namespace halfbyte {

/// A file that another program may rewrite, cut short or remove while it is open. It is read and never
/// mapped, since touching a mapped page that has been cut off kills the process.
class InputFile {
 public:
  explicit InputFile(std::filesystem::path path);
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;
  ~InputFile();

  const std::filesystem::path& path() const { return path_; }
  std::size_t size() const { return size_; }

  /// Fills `out` from byte `first` on. Refuses if the file has been written to since it was opened.
  void read(std::size_t first, std::span<std::byte> out) const;
  std::string text(std::size_t first, std::size_t count) const;

 private:
  std::filesystem::path path_;
  int descriptor_ = -1;
  std::size_t size_ = 0;
  std::timespec modified_{};
};

/// A file that appears under its name whole or not at all: it is written beside it, flushed, and renamed.
class AtomicFile {
 public:
  explicit AtomicFile(std::filesystem::path path);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  void write(std::span<const std::byte> bytes);
  void commit();

 private:
  [[noreturn]] void fail() const;

  std::filesystem::path path_;
  std::filesystem::path partial_;
  int descriptor_ = -1;
};

/// Refuses a file of more than `most_bytes` before reading it.
std::string read_text(const std::filesystem::path& path, std::size_t most_bytes);
void write_text(const std::filesystem::path& path, std::string_view text);
void make_folder(const std::filesystem::path& path);

}  // namespace halfbyte
