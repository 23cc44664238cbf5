#include "core/isa.h"

#include <atomic>
#include <stdexcept>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace shardfeed {
namespace {

constexpr const char* kNames[] = {"portable", "avx2", "neon"};

Isa best() {
#if defined(__x86_64__)
  __builtin_cpu_init();
  // A hypervisor can mask F16C and leave AVX2. Not every compiler's builtin knows F16C.
  unsigned eax, ebx, ecx, edx;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  return __builtin_cpu_supports("avx2") && f16c ? Isa::avx2 : Isa::portable;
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
