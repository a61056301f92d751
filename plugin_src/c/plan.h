// What an export's plan file says. pipeline/serving/c_plan.py writes it, and gives its grammar.
#pragma once

#include <array>
#include <filesystem>
#include <fstream>

#include "tensorrt/description.h"

namespace pipeline::exported {

constexpr const char *kPlanFile = "plan.bin", *kWeightsFile = "weights.bin", *kPluginsFolder = "plugins";
constexpr const char* kMagic = "trt-pipeline-plan-2";

// The same function as zlib's. It takes eight bytes at a time, as it runs over all the weights.
inline uint32_t crc32(std::string_view data) {
  static const auto tables = [] {
    std::array<std::array<uint32_t, 256>, 8> made;
    for (uint32_t byte = 0; byte < 256; ++byte) {
      uint32_t crc = byte;
      for (auto& table : made) {
        for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (crc & 1 ? 0xEDB88320 : 0);
        table[byte] = crc;
      }
    }
    return made;
  }();
  uint32_t crc = ~0u;
  const auto* at = reinterpret_cast<const uint8_t*>(data.data());
  size_t left = data.size();
  for (; left >= 8; left -= 8, at += 8) {
    crc = tables[7][at[0] ^ uint8_t(crc)] ^ tables[6][at[1] ^ uint8_t(crc >> 8)] ^
          tables[5][at[2] ^ uint8_t(crc >> 16)] ^ tables[4][at[3] ^ uint8_t(crc >> 24)] ^ tables[3][at[4]] ^
          tables[2][at[5]] ^ tables[1][at[6]] ^ tables[0][at[7]];
  }
  for (; left > 0; --left) crc = crc >> 8 ^ tables[0][*at++ ^ uint8_t(crc)];
  return ~crc;
}

inline std::string read_file(const std::filesystem::path& path) {
  std::error_code error;
  const size_t size = std::filesystem::file_size(path, error);
  if (error) throw std::runtime_error("cannot read " + path.string() + ": " + error.message());
  std::string content(size, '\0');
  if (!std::ifstream(path, std::ios::binary).read(content.data(), size))
    throw std::runtime_error("cannot read " + path.string());
  return content;
}

inline void check_checksum(const std::filesystem::path& path, std::string_view content, int64_t expected) {
  if (crc32(content) != expected)
    throw std::runtime_error(path.string() + " does not match its checksum. Export the bundle again");
}

// The plan's variables: the length of each axis of each input, and then the counts.
using Variables = std::vector<int64_t>;

inline int64_t value_of(const Size& size, const Variables& variables) {
  if (size.kind == Size::kNumber) return size.value;
  if (size.kind == Size::kDim) return variables.at(size.value);
  return Integers{}.apply(size.kind, value_of(size.operands[0], variables), value_of(size.operands[1], variables));
}

inline Tensor tensor_of(const Spec& spec, const Variables& variables) {
  Tensor tensor{nullptr, spec.dtype, spec.format, spec.present ? int32_t(spec.shape.size()) : -1, {}};
  for (int axis = 0; axis < tensor.rank; ++axis) tensor.shape[axis] = value_of(spec.shape[axis], variables);
  return tensor;
}

// An input or an output of the model.
struct Port {
  std::string name, shape_text;
  Spec spec;
  std::vector<Size> true_shape;  // empty unless a length depends on data
};

struct Profile {
  std::vector<Limit> limits;
  std::array<Variables, 3> corners;  // min, opt and max
};

// A part of the scratch memory, which starts where the highest of the buffers `below` it ends.
struct Buffer {
  Spec spec;
  std::vector<int64_t> below;
};

struct Step {
  std::string name, library, attrs;
  std::vector<std::pair<int64_t, Size>> patches;
  int64_t num_inputs;
  std::vector<Spec> tensors;
  std::vector<int64_t> slots;  // of the tensors that are present, counting inputs, outputs, weights and then buffers
  std::vector<int64_t> live;   // the buffers that its workspace lies above
};

struct Tuned {
  std::string gpu;
  Variables least, most;             // of the inputs' axes
  std::vector<std::string> tactics;  // one for each step
};

class Plan {
 public:
  std::string target, ranges;
  std::vector<int64_t> architectures, weight_offsets;
  int64_t weights_checksum, num_counts;
  std::vector<std::pair<std::string, int64_t>> plugins;  // with their checksums
  std::vector<Port> inputs, outputs;
  std::vector<Profile> profiles;
  std::vector<Buffer> buffers;
  std::vector<Step> steps;
  std::vector<Tuned> tuned;

  explicit Plan(const std::filesystem::path& path) {
    const std::string content = read_file(path);
    Reader in(content);
    if (in.word() != kMagic) {
      throw std::runtime_error(path.string() + " is damaged, or from another release than this program's " +
                               "trt_pipeline.cpp. Export the bundle again, and compile the source that comes with it");
    }
    const int64_t checksum = in.number();
    check_checksum(path, in.rest(), checksum);
    target = in.text(), architectures = in.numbers(), weights_checksum = in.number(), weight_offsets = in.numbers();
    plugins = in.list([&] { return std::pair<std::string, int64_t>{in.text(), in.number()}; });
    const auto port = [&] { return Port{in.text(), in.text(), in.spec(), in.sizes()}; };
    inputs = in.list(port), outputs = in.list(port), num_counts = in.number(), ranges = in.text();
    const auto limit = [&] { return Limit{in.text(), in.size(), in.number(), in.number(), in.number()}; };
    profiles = in.list([&] { return Profile{in.list(limit), {in.numbers(), in.numbers(), in.numbers()}}; });
    buffers = in.list([&] { return Buffer{in.spec(), in.numbers()}; });
    const auto patch = [&] { return std::pair<int64_t, Size>{in.number(), in.size()}; };
    steps = in.list([&] {
      return Step{in.text(),    in.text(),   in.text(), in.list(patch), in.number(), in.list([&] { return in.spec(); }),
                  in.numbers(), in.numbers()};
    });
    tuned = in.list([&] { return Tuned{in.text(), in.numbers(), in.numbers(), in.list([&] { return in.text(); })}; });
  }

 private:
  // Takes words off the front of the file. Beyond the checksum, it reads only what the exporter wrote.
  class Reader {
   public:
    explicit Reader(std::string_view content) : rest_(content) {}
    std::string_view rest() const { return rest_; }
    std::string_view word() { return take(rest_.find(' ')); }
    int64_t number() { return parse(word()); }
    std::string text() { return std::string(take(number())); }

    template <class Item>
    std::vector<std::invoke_result_t<Item>> list(Item item) {
      std::vector<std::invoke_result_t<Item>> items;
      for (int64_t left = number(); left > 0; --left) items.push_back(item());
      return items;
    }
    std::vector<int64_t> numbers() {
      return list([&] { return number(); });
    }
    std::vector<Size> sizes() {
      return list([&] { return size(); });
    }

    Size size() {
      const auto kind = Size::Kind(number());
      if (kind == Size::kNumber || kind == Size::kDim) return {kind, number(), 0, {}};
      return {kind, 0, 0, {size(), size()}};
    }
    Spec spec() {
      if (!number()) return {};
      return {true, DType(number()), Format(number()), sizes()};
    }

   private:
    static int64_t parse(std::string_view word) {
      int64_t value = -1;
      std::from_chars(word.data(), word.data() + word.size(), value);
      return value;
    }
    // Also drops the space that follows.
    std::string_view take(size_t length) {
      const std::string_view taken = rest_.substr(0, length);
      rest_.remove_prefix(std::min(taken.size() + 1, rest_.size()));
      return taken;
    }

    std::string_view rest_;
  };
};

}  // namespace pipeline::exported
