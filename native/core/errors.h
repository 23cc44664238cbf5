#pragma once

#include <stdexcept>

namespace shardfeed {

// A fault in the user's files. Python sees it as shardfeed.DataError.
struct DataError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A caller's mistake. Python sees it as ValueError.
inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

}  // namespace shardfeed
