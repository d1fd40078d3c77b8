#include "cpu/kernels.h"

#ifdef __linux__
#include <sys/auxv.h>
#endif

#include <string>

#include "base/error.h"

namespace weightcast {

extern const Kernels kAvx512Zen5Kernels, kAvx512VnniKernels, kAvx512Kernels, kAvx2Kernels, kNeonDotKernels,
    kNeonKernels, kPortableKernels;

namespace {

[[maybe_unused]] bool has_neon_dot_products() {
#if defined(__aarch64__) && defined(__linux__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__ARM_FEATURE_DOTPROD)
  return true;
#else
  return false;
#endif
}

}  // namespace

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> supported;
#if defined(__x86_64__)
  // Every processor with AVX2 and FMA has F16C, which not every compiler can ask about.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw")) {
      // Zen 5 is the first of AMD's with this extension.
      if (__builtin_cpu_is("amd") && __builtin_cpu_supports("avx512vp2intersect"))
        supported.push_back(&kAvx512Zen5Kernels);
      if (__builtin_cpu_supports("avx512vnni")) supported.push_back(&kAvx512VnniKernels);
      supported.push_back(&kAvx512Kernels);
    }
    supported.push_back(&kAvx2Kernels);
  }
#elif defined(__aarch64__)
  if (has_neon_dot_products()) supported.push_back(&kNeonDotKernels);
  supported.push_back(&kNeonKernels);
#endif
  supported.push_back(&kPortableKernels);
  return supported;
}

const Kernels& choose_kernels(std::string_view name) {
  std::string names;
  for (const Kernels* kernels : supported_kernels()) {
    if (name.empty() || kernels->name == name) return *kernels;
    names.append(names.empty() ? "" : ", ").append(kernels->name);
  }
  fail("this processor has no kernels called '", name, "'; it has ", names);
}

}  // namespace weightcast
