// ScatterElements and ScatterND, in place on a copy of the data. Bound by memory, or by atomics where indices repeat.
//
// The data is seen as slices, which for ScatterElements are single elements, and an update names one slice. An update
// whose index is outside the data is dropped. With no reduction, the updates first claim their slices, so that the last
// one wins as it does on a CPU. A reduction uses atomics, on a 32-bit copy if the type is narrower.
#include "common/device.cuh"

enum Reduction { kNone, kAdd, kMul, kMax, kMin };
constexpr int kThreads = 256, kTogether = 4;
using Wide = std::conditional_t<std::is_integral_v<T>, std::conditional_t<sizeof(T) == 8, int64_t, int32_t>, float>;
using Bits = std::conditional_t<sizeof(Wide) == 8, unsigned long long, unsigned>;
constexpr bool kWidened = !std::is_same_v<T, Wide>;

// Finds the slice that each update names. kRank axes of the data are indexed, and kAxis is that of ScatterElements, or
// -1 for ScatterND.
struct Targets {
  const Position* indices;
  int64_t lengths[kMaxRank];
  Div64 extents[kMaxRank];  // the shape of ScatterElements' indices

  // Returns -1 if the update is outside the data.
  __device__ int64_t slice_of(int64_t update) const {
    int64_t slice = 0, stride = 1, rest = update;
    bool inside = true;
#pragma unroll
    for (int i = kRank - 1; i >= 0; --i) {
      int64_t index;
      if constexpr (kAxis < 0) {
        index = indices[update * kRank + i];
      } else {
        const auto parts = extents[i].divide(rest);
        index = i == kAxis ? int64_t(indices[update]) : i == 0 ? rest : int64_t(parts.remainder);
        rest = parts.quotient;
      }
      if (index < 0) index += lengths[i];
      inside &= uint64_t(index) < uint64_t(lengths[i]);
      slice += uint64_t(index) * stride, stride *= lengths[i];
    }
    return inside ? slice : -1;
  }
};

__device__ int64_t thread_index() { return blockIdx.x * int64_t(kThreads) + threadIdx.x; }

// The first launch clears the slices that are named, and the second leaves the number of the last update in each.
__global__ void __launch_bounds__(kThreads) claim(Targets targets, uint32_t* owners, int64_t updates, bool clear) {
  const int64_t update = thread_index();
  wait_for_inputs();
  const int64_t slice = update < updates ? targets.slice_of(update) : -1;
  if (slice < 0) return;
  if (clear) {
    owners[slice] = 0;
  } else {
    atomicMax(owners + slice, uint32_t(update));
  }
}

// NaN wins a maximum or a minimum, and integers wrap around.
template <class Value>
__device__ Value reduced(Value old, Value value) {
  using Product = std::conditional_t<std::is_integral_v<Value>, Bits, Value>;
  if (kReduction == kMul) return Value(Product(old) * Product(value));
  const bool replaces = kReduction == kMax ? value > old : value < old;
  return replaces || value != value ? value : old;
}

template <class Value>
__device__ void reduce_into(Value* target, Value value) {
  Bits* word = reinterpret_cast<Bits*>(target);
  if constexpr (kReduction == kAdd && std::is_integral_v<Value>) {
    atomicAdd(word, Bits(value));
  } else if constexpr (kReduction == kAdd) {
    atomicAdd(target, value);
  } else {
    for (Bits seen = *word;;) {
      Value old;
      memcpy(&old, &seen, sizeof old);
      const Value result = reduced(old, value);
      Bits wanted;
      memcpy(&wanted, &result, sizeof wanted);
      if (wanted == seen) return;
      const Bits found = atomicCAS(word, seen, wanted);
      if (found == seen) return;
      seen = found;
    }
  }
}

// A thread loads for kTogether elements before it stores any.
template <class In, class Out>
__global__ void __launch_bounds__(kThreads)
    scatter(Targets targets, const In* values, Out* out, const uint32_t* owners, int64_t count, Div64 slice_size) {
  wait_for_inputs();
  In own[kTogether];
  int64_t offsets[kTogether];
#pragma unroll
  for (int turn = 0; turn < kTogether; ++turn) {
    const int64_t i = (blockIdx.x * int64_t(kTogether) + turn) * kThreads + threadIdx.x, safe = min(i, count - 1);
    const auto [update, column] = slice_size.divide(safe);
    own[turn] = values[safe];
    const int64_t slice = targets.slice_of(update);
    const bool writes = i < count && slice >= 0 && (kReduction != kNone || owners[slice] == update);
    offsets[turn] = writes ? int64_t(slice * slice_size.value + column) : -1;
  }
#pragma unroll
  for (int turn = 0; turn < kTogether; ++turn) {
    if (offsets[turn] < 0) continue;
    if constexpr (kReduction == kNone) {
      out[offsets[turn]] = own[turn];
    } else {
      reduce_into(out + offsets[turn], Out(own[turn]));
    }
  }
}

template <class From, class To>
__global__ void __launch_bounds__(kThreads) convert_all(const From* from, To* to, int64_t count) {
  const int64_t i = thread_index();
  wait_for_inputs();
  if (i < count) to[i] = To(from[i]);
}

size_t workspace_size(const Call& call) {
  if (kReduction == kNone) return call.out.count(0, kRank) * sizeof(uint32_t);
  return kWidened ? call.out.count() * sizeof(Wide) : 0;
}

Grid grid_for(int64_t count) { return {ceil_div(count, kThreads), kThreads}; }

// It is a template so that only the branch for this reduction and type is compiled.
template <class Element>
void apply(const Call& call, const Targets& targets, Element* out) {
  const int64_t count = call.updates.count(), elements = call.out.count();
  const Div64 slice_size(call.out.count(kRank));
  const auto scatter_into = [&](auto* to, const uint32_t* owners) {
    enqueue(scatter<T, std::remove_pointer_t<decltype(to)>>, grid_for(ceil_div(count, kTogether)), call.stream, targets,
            call.updates.as<T>(), to, owners, count, slice_size);
  };
  if constexpr (kReduction == kNone) {
    const int64_t updates = count / slice_size.value;
    require(updates <= UINT32_MAX, "a scatter takes at most 2^32 indices");
    auto* owners = static_cast<uint32_t*>(call.workspace);
    for (bool clear : {true, false}) enqueue(claim, grid_for(updates), call.stream, targets, owners, updates, clear);
    if (!aligned(16, call.updates.data, out, slice_size.value * sizeof(T))) return scatter_into(out, owners);
    constexpr int kWidth = 16 / sizeof(T);
    enqueue(scatter<uint4, uint4>, grid_for(ceil_div(count / kWidth, kTogether)), call.stream, targets,
            call.updates.as<uint4>(), call.out.as<uint4>(), owners, count / kWidth, Div64(slice_size.value / kWidth));
  } else if constexpr (kWidened) {
    auto* wide = static_cast<Wide*>(call.workspace);
    enqueue(convert_all<Element, Wide>, grid_for(elements), call.stream, out, wide, elements);
    scatter_into(wide, nullptr);
    enqueue(convert_all<Wide, Element>, grid_for(elements), call.stream, wide, out, elements);
  } else {
    scatter_into(out, nullptr);
  }
}

void launch(const Call& call) {
  if (call.updates.count() == 0 || call.out.count() == 0) return;
  Targets targets{call.indices.as<Position>()};
  for (int i = 0; i < kRank; ++i) {
    targets.lengths[i] = call.out.dim(i);
    if (kAxis >= 0) targets.extents[i] = Div64(call.indices.dim(i));
  }
  apply(call, targets, call.out.as<T>());
}
