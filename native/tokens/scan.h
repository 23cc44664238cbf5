// Finds the separators in a stretch of a file, for the index of documents.
#pragma once

#include <cstdint>
#include <vector>

#include "core/errors.h"
#include "core/workers.h"
#include "storage/files.h"
#include "tokens/token_loops.h"

namespace shardfeed {

class ScanJob : public Job {
 public:
  ScanJob(const Ranges& ranges, TokenType type, int64_t id)
      : ranges_(ranges), type_(type), id_(id) {
    require(type.valid(), "a token's width must be 1, 2, 4 or 8");
  }

  // Of the tokens that equal the id, counted through the ranges laid end to end.
  std::vector<int64_t> places;

 protected:
  void run() override {
    RangeReader reader(ranges_, 0, ranges_.count);
    for (int64_t i = 0, seen = 0; i < ranges_.count; ++i) {
      const Tokens tokens{reader.read(i), ranges_.size[i] / type_.width, type_};
      find_all(tokens, id_, seen, places);
      seen += tokens.count;
    }
    reader.finish();
  }

 private:
  const Ranges& ranges_;
  TokenType type_;
  int64_t id_;
};

}  // namespace shardfeed
