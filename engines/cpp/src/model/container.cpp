#include "model/container.h"

#include <bit>
#include <cstdint>
#include <cstring>

#include "base/error.h"

namespace weightcast {
namespace {

static_assert(std::endian::native == std::endian::little, "tensors are used in place, and are little-endian");

constexpr size_t kMaxHeaderBytes = 100'000'000;
constexpr size_t kMaxTensorBytes = size_t(1) << 48;

size_t element_bytes(const std::string& dtype) {
  if (dtype == "F32" || dtype == "I32") return 4;
  if (dtype == "F16" || dtype == "BF16" || dtype == "I16") return 2;
  if (dtype == "F8_E5M2" || dtype == "F8_E4M3" || dtype == "I8" || dtype == "U8") return 1;
  fail("unknown dtype '", dtype, "'");
}

StoredTensor locate_tensor(const Json& entry, std::string_view data) {
  StoredTensor tensor{entry["dtype"].string(), {}, {}};
  size_t bytes = element_bytes(tensor.dtype);
  for (const Json& extent : entry["shape"].array()) {
    tensor.shape.push_back(extent.integer(1, kMaxTensorBytes / bytes));
    bytes *= tensor.shape.back();
  }
  const auto& offsets = entry["data_offsets"].array();
  if (offsets.size() != 2) fail("expected two offsets");
  const size_t begin = offsets[0].integer(0, kMaxTensorBytes), end = offsets[1].integer(0, kMaxTensorBytes);
  if (begin + bytes != end) fail("its offsets contradict its shape");
  if (end > data.size()) fail("the file is truncated; copy or export it again");
  tensor.bytes = data.substr(begin, bytes);
  return tensor;
}

std::string_view header_of(std::string_view file) {
  if (file.starts_with("version https://git-lfs")) fail("a Git LFS pointer stands in for the file; run git lfs pull");
  uint64_t length = 0;
  if (file.size() <= sizeof length || file[sizeof length] != '{') fail("not a .yalm file");
  std::memcpy(&length, file.data(), sizeof length);
  if (length > kMaxHeaderBytes) fail("not a .yalm file");
  if (length > file.size() - sizeof length) fail("the file is truncated; copy or export it again");
  return file.substr(sizeof length, length);
}

}  // namespace

Container::Container(std::string_view file) {
  const std::string_view text = header_of(file), data = file.substr(sizeof(uint64_t) + text.size());
  const Json header = about("header", [&] { return Json::parse(text); });
  size_t claimed = 0;
  for (const Json::Member& member : header.object()) {
    if (member.key == "__metadata__") {
      metadata_ = member.value;
      continue;
    }
    tensors_[member.key] = about(member.key, [&] { return locate_tensor(member.value, data); });
    claimed += tensors_[member.key].bytes.size();
  }
  if (claimed != data.size()) fail("the tensors take ", claimed, " bytes, but the file has ", data.size(), " for them");
  if (metadata_.is_null() || !has_metadata("dtype"))
    fail("a safetensors file, but not a .yalm file; make one with `weightcast export yalm`");
}

const StoredTensor& Container::tensor(const std::string& name) const {
  const auto found = tensors_.find(name);
  if (found == tensors_.end()) fail("the tensor ", name, " is missing");
  return found->second;
}

const std::string& Container::metadata(std::string_view key) const {
  const Json* value = metadata_.find(key);
  if (!value) fail("the metadata has no '", key, "'");
  return value->string();
}

}  // namespace weightcast
