#include "core/isa.h"

#include <atomic>
#include <stdexcept>

namespace shardfeed {
namespace {

constexpr const char* kNames[] = {"portable", "avx2", "neon"};

Isa best() {
#if defined(__x86_64__)
  __builtin_cpu_init();
  return __builtin_cpu_supports("avx2") ? Isa::avx2 : Isa::portable;  // AVX2 implies F16C
#elif defined(__aarch64__)
  return Isa::neon;
#else
  return Isa::portable;
#endif
}

std::atomic<Isa> active{best()};

}  // namespace

Isa active_isa() { return active.load(std::memory_order_relaxed); }

std::vector<std::string> available_isas() {
  if (best() == Isa::portable) return {kNames[0]};
  return {kNames[static_cast<int>(best())], kNames[0]};
}

void use_isa(const std::string& name) {
  for (Isa isa : {best(), Isa::portable}) {
    if (name == kNames[static_cast<int>(isa)]) return active.store(isa);
  }
  throw std::invalid_argument("this machine has no instruction set called " + name);
}

}  // namespace shardfeed
