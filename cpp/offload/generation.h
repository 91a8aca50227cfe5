// A file that holds the state after one step. docs/formats.md describes it for users.
#pragma once

#include <cstdint>
#include <string>

#include "offload/file.h"
#include "offload/layout.h"

namespace jk::offload {

class Generation {
 public:
  // Makes the file, with all its space, unless it is there. It appears whole or not at all.
  static void create(const std::string& path, const Layout& layout);

  // With `lock`, it first waits for any other step or checkpoint that holds this file.
  Generation(std::string path, const Layout& layout, bool lock);

  [[nodiscard]] const std::string& path() const { return file_.path(); }
  [[nodiscard]] int64_t blocks() const { return static_cast<int64_t>(header_.blocks); }
  // A random number that identifies the write that the file holds, or 0 if that write is not
  // complete.
  [[nodiscard]] uint64_t token() const { return header_.token; }
  // Higher for a later write.
  [[nodiscard]] uint64_t sequence() const { return header_.sequence; }

  void mark(uint64_t token, uint64_t sequence);
  // Each takes whole blocks in a page-aligned buffer, and is safe to call from many threads.
  void read(char* blocks, int64_t first, int64_t count) const;
  void verify(char* blocks, int64_t first, int64_t count, uint64_t token) const;  // After `read`.
  void write(char* blocks, int64_t first, int64_t count, uint64_t token) const;

 private:
  struct Header {
    uint64_t magic, version, fingerprint, blocks, token, sequence;
  };

  static void write_header(const File& file, const Header& header);

  File file_;
  Header header_{};
};

}  // namespace jk::offload
