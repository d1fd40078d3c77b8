#include "model/model.h"

#include "model/versions.h"

namespace weightcast {
namespace {

Decoder load_decoder(const Container& file) {
  std::string_view dtype = file.metadata("dtype");
  const bool extended = dtype.ends_with("+ext");
  if (extended) dtype.remove_suffix(4);
  const size_t version = extended ? 1 + choose("ext_version", file.metadata("ext_version"), {"1", "2"}) : 0;
  const auto format = Format(choose("dtype", dtype, {"fp32", "fp16", "bf16", "fp8", "int8", "int4"}));
  if (format == Format::kInt4 && version < 2) fail("int4 weights need version 2 of the extended profile");

  Decoder decoder = version == 2 ? read_version2(file) : version == 1 ? read_version1(file) : read_upstream(file);
  Binder binder(file, version == 2 ? version2_storage(format) : version1_storage(format));
  decoder.bind(binder);
  return decoder;
}

}  // namespace

Model::Model(std::string_view bytes) : file(bytes), decoder(load_decoder(file)) {}

}  // namespace weightcast
