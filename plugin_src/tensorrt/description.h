// What a layer's `description` field says. pipeline/runtime/description.py writes it, and gives its grammar.
#pragma once

#include <algorithm>
#include <charconv>
#include <map>
#include <sstream>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "common/abi.h"

namespace pipeline {

// The plugin versions. Stored engines hold both.
constexpr const char *kFirstVersion = "1", *kVersion = "2";

// An integer, a dim, an axis of one of the layer's inputs, or an operation on two sizes.
struct Size {
  enum Kind { kNumber, kDim, kAxis, kSum, kProduct, kFloorDivide, kMin, kMax } kind;
  int64_t value = 0;  // the number, or the index of the dim or input
  int32_t axis = 0;
  std::vector<Size> operands;
};

struct Spec {
  bool present;
  DType dtype;
  Format format;
  std::vector<Size> shape;
};

// The values that one profile allows a dim.
struct Limit {
  std::string name;
  Size size;
  int64_t min, max, multiple_of;
};

struct Description {
  const char* version = kFirstVersion;
  // cuBLASLt needs 256, and TensorRT's plans give a plugin 128. The first version asked for no room to round up in.
  size_t workspace_alignment = 1;
  std::string text, name, library, attrs;
  bool carrier;  // whether the layer has one more input, whose shape holds the dims that the others do not reveal
  std::vector<Size> dims;
  std::vector<std::pair<int64_t, Size>> patches;    // the int64 attributes that depend on dims, by offset
  std::vector<Spec> inputs, outputs;                // the kernel's, absent ones included
  std::vector<Spec> layer_inputs;                   // those that are present, then the carrier
  std::vector<std::vector<Limit>> profiles;         // a launch must fit one of them, if there are any
  int64_t workspace_bytes = -1;                     // the most that any launch needs, or -1 if that was not measured
  std::map<std::vector<int64_t>, int32_t> tactics;  // the tuned ones, by the values of `dims`

  explicit Description(std::string source) : text(std::move(source)) {
    std::istringstream in(text);
    library = word(in);
    const bool current = library == kVersion;
    if (current) version = kVersion, workspace_alignment = 256, library = word(in);
    require(library.find('/') == std::string::npos);
    const std::string hex = word(in);
    for (size_t at = 0; at < hex.size(); at += 2) attrs.push_back(char(parse(hex.substr(at, 2), 0, 255, 16)));
    carrier = number(in, 0, 1);
    for (int64_t left = number(in); left > 0; --left) dims.push_back(size(in));
    for (int64_t left = number(in); left > 0; --left) {
      const int64_t offset = number(in, 0, int64_t(attrs.size()) - 8);
      patches.emplace_back(offset, size(in));
    }
    for (auto* side : {&inputs, &outputs})
      for (int64_t left = number(in); left > 0; --left) side->push_back(spec(in));
    for (int64_t left = current ? number(in) : 0; left > 0; --left) profiles.push_back(profile(in));
    if (current) workspace_bytes = number(in, -1, INT64_MAX);
    for (int64_t left = current ? number(in) : 0; left > 0; --left) tactics.insert(tuned(in));
    require(!outputs.empty() && std::getline(in >> std::ws, name));
    for (const Spec& input : inputs)
      if (input.present) layer_inputs.push_back(input);
    if (carrier) layer_inputs.push_back({true, DType::int32, Format::LINEAR, {}});
  }

 private:
  static constexpr int kMaxDepth = 1000;

  static void require(bool condition) {
    if (!condition) throw std::runtime_error("the layer's description is damaged, or from another release");
  }
  static std::string word(std::istream& in) {
    std::string found;
    require(bool(in >> found));
    return found;
  }
  static int64_t parse(const std::string& word, int64_t least, int64_t most, int base = 10) {
    int64_t value = 0;
    const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), value, base);
    require(error == std::errc() && end == word.data() + word.size() && least <= value && value <= most);
    return value;
  }
  static int64_t number(std::istream& in, int64_t least = 0, int64_t most = INT32_MAX) {
    return parse(word(in), least, most);
  }

  Size size(std::istream& in, int depth = 0) const {
    static const std::pair<const char*, Size::Kind> operations[] = {
        {"+", Size::kSum}, {"*", Size::kProduct}, {"//", Size::kFloorDivide}, {"min", Size::kMin}, {"max", Size::kMax}};
    require(depth < kMaxDepth);
    const std::string first = word(in);
    if (first == "dim") return {Size::kDim, number(in, 0, int64_t(dims.size()) - 1)};
    if (first == "axis") return {Size::kAxis, number(in), int32_t(number(in, 0, kMaxRank - 1))};
    for (const auto& [symbol, kind] : operations) {
      if (first != symbol) continue;
      Size result{kind};
      for (int side = 0; side < 2; ++side) result.operands.push_back(size(in, depth + 1));
      return result;
    }
    return {Size::kNumber, parse(first, INT64_MIN, INT64_MAX)};
  }

  Spec spec(std::istream& in) const {
    const int64_t rank = number(in, -1, kMaxRank);
    if (rank < 0) return {};
    Spec result{true, DType(number(in, 0, int(DType::boolean))), Format(number(in, 0, int(Format::DHWC8)))};
    for (int axis = 0; axis < rank; ++axis) result.shape.push_back(size(in));
    return result;
  }

  std::vector<Limit> profile(std::istream& in) const {
    const auto positive = [&] { return number(in, 1, INT64_MAX); };
    std::vector<Limit> limits;
    for (int64_t left = number(in); left > 0; --left)
      limits.push_back({word(in), size(in), positive(), positive(), positive()});
    return limits;
  }

  std::pair<std::vector<int64_t>, int32_t> tuned(std::istream& in) const {
    const int32_t tactic = number(in);
    std::vector<int64_t> values(dims.size());
    for (int64_t& value : values) value = number(in, 0, INT64_MAX);
    return {values, tactic};
  }
};

// Computes sizes from the shapes of a layer's inputs: in integers, or in TensorRT's symbolic expressions.
// A Shape has `nbDims` and `d`. An Algebra has `number(value)` and `apply(kind, left, right)`.
template <class Shape, class Algebra>
class Sizes {
 public:
  using Value = decltype(std::declval<Algebra>().number(0));

  Sizes(const Description& description, const std::vector<Shape>& inputs, Algebra algebra)
      : inputs_(inputs), algebra_(algebra) {
    if (inputs.size() != description.layer_inputs.size()) throw std::runtime_error("the number of inputs is wrong");
    for (const Size& dim : description.dims) dims_.push_back((*this)(dim));
  }

  const std::vector<Value>& dims() const { return dims_; }

  Value operator()(const Size& size) const {
    switch (size.kind) {
      case Size::kNumber:
        return algebra_.number(size.value);
      case Size::kDim:
        return dims_[size.value];
      case Size::kAxis:
        if (size.axis >= inputs_.at(size.value).nbDims) throw std::runtime_error("an input has too few axes");
        return inputs_[size.value].d[size.axis];
      default:
        return algebra_.apply(size.kind, (*this)(size.operands[0]), (*this)(size.operands[1]));
    }
  }

 private:
  const std::vector<Shape>& inputs_;
  Algebra algebra_;
  std::vector<Value> dims_;
};

struct Integers {
  int64_t number(int64_t value) const { return value; }
  int64_t apply(Size::Kind kind, int64_t left, int64_t right) const {
    if (kind == Size::kSum) return left + right;
    if (kind == Size::kProduct) return left * right;
    if (kind == Size::kMin) return std::min(left, right);
    if (kind == Size::kMax) return std::max(left, right);
    if (right == 0) throw std::runtime_error("the shapes of the inputs make a size divide by zero");
    return left / right - (left % right != 0 && (left < 0) != (right < 0));
  }
};

}  // namespace pipeline
