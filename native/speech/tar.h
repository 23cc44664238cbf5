// Walks a tar's headers without reading the members between them.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "core/errors.h"
#include "speech/strings_column.h"

namespace shardfeed {

// The tar itself is corrupt or cut short, as opposed to a read that failed.
struct BrokenTar : DataError {
  using DataError::DataError;
};

class TarReader {
 public:
  // Gives `size` bytes or more from `offset`, valid until the next call.
  using Fetch = std::function<std::string_view(int64_t offset, int64_t size)>;

  struct Member {
    std::string name;
    int64_t offset = 0;
    int64_t size = 0;
    bool plain = false;  // a regular file: no link, folder or sparse file
    bool folder = false;
  };

  // `path` is for messages.
  TarReader(std::string path, int64_t size, Fetch fetch);

  // Reads ustar, GNU and PAX headers, and goes on into tars that were appended to this one.
  // Returns false at the end, and throws a BrokenTar if the tar is corrupt or cut short.
  bool next(Member& member);

  // Bytes inside a member, valid until the next call.
  std::string_view read(int64_t offset, int64_t size);

 private:
  void apply_pax(std::string_view records, Member& member) const;
  [[noreturn]] void corrupt() const;
  [[noreturn]] void cut_short(const std::string& where) const;

  std::string path_;
  int64_t size_;
  Fetch fetch_;
  int64_t at_ = 0;
  bool ended_ = false;  // the last block read was an end mark
  std::string_view window_;
  int64_t window_at_ = 0;
};

// The text files that may describe an utterance: .txt, .lab and .json, up to 1 MiB.
bool is_side_file(const TarReader::Member& member);

// One entry for each member but folders.
struct TarListing {
  Strings names;
  std::vector<int64_t> ranges;  // offset and size; the size is -1 for a link or a sparse file
  Strings contents;             // of side files, if they were asked for; else empty
};

TarListing list_tar(TarReader& tar, bool with_sides);

}  // namespace shardfeed
