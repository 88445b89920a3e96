#include "planner/files/text_file.h"

#include <ebbtide/bytes.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <memory>
#include <random>
#include <stdexcept>

namespace ebbtide::planner {
namespace {

namespace fs = std::filesystem;

struct CloseFile {
  void operator()(std::FILE* file) const { std::fclose(file); }
};
using File = std::unique_ptr<std::FILE, CloseFile>;

[[noreturn]] void fail_on(const fs::path& path, const char* action, int error = errno) {
  throw fs::filesystem_error(action, path, std::error_code(error, std::generic_category()));
}

bool write_all(const File& file, std::string_view text) {
  return file && std::fwrite(text.data(), 1, text.size(), file.get()) == text.size() &&
         std::fflush(file.get()) == 0;
}

}  // namespace

std::string read_text_file(const fs::path& path) {
  const File file(std::fopen(path.c_str(), "rbe"));
  if (!file) fail_on(path, "cannot read");
  std::error_code is_no_regular_file;
  const std::uintmax_t known_bytes = fs::file_size(path, is_no_regular_file);
  bool is_too_large = !is_no_regular_file && known_bytes > kLargestFileBytes;
  std::string text;
  std::array<char, 1 << 16> chunk{};
  while (!is_too_large && std::feof(file.get()) == 0) {
    text.append(chunk.data(), std::fread(chunk.data(), 1, chunk.size(), file.get()));
    if (std::ferror(file.get()) != 0) fail_on(path, "cannot read");
    is_too_large = std::ssize(text) > kLargestFileBytes;
  }
  if (is_too_large) {
    throw std::invalid_argument(path.string() + ": the file is larger than the limit of " +
                                format_bytes(kLargestFileBytes));
  }
  return text;
}

void write_text_file(const fs::path& path, std::string_view text) {
  const fs::file_status status = fs::status(path);
  if (fs::exists(status) && !fs::is_regular_file(status)) {
    // A pipe or a terminal, which must not be replaced.
    if (!write_all(File(std::fopen(path.c_str(), "wbe")), text)) fail_on(path, "cannot write");
    return;
  }
  const fs::path target = fs::exists(status) ? fs::canonical(path) : path;
  const fs::path draft =
      target.parent_path() / (".ebbtide-" + std::to_string(std::random_device()()) + ".tmp");
  const File file(std::fopen(draft.c_str(), "wbxe"));
  if (!file) fail_on(path, "cannot write");
  std::error_code ignored;
  if (fs::exists(status)) fs::permissions(draft, status.permissions(), ignored);
  if (write_all(file, text) && fsync(fileno(file.get())) == 0 &&
      std::rename(draft.c_str(), target.c_str()) == 0) {
    return;
  }
  const int error = errno;
  fs::remove(draft, ignored);
  fail_on(path, "cannot write", error);
}

}  // namespace ebbtide::planner
