// Greedy non-maximum suppression of boxes [batch, boxes, 4] by scores [batch, classes, boxes]. The first `count` rows
// of the result are (image, class, box), and the others are zeros.
//
// A group is one class of one image. Its boxes are sorted by score, and one block then goes through them 64 at a time:
// it tests them against the boxes kept so far and against each other, and settles them in order. A prefix sum over the
// groups' counts places their rows. The sort bounds the speed if few boxes are kept, and otherwise that one block does.
#include "selection/scan.cuh"
#include "selection/sort.cuh"

constexpr int kChunk = 64, kSuppressThreads = 512, kSlices = kSuppressThreads / kChunk, kWriteThreads = 256;
constexpr uint32_t kBelowThreshold = ~0u;
using ChunkMask = unsigned long long;

struct alignas(16) Box {
  float left, top, right, bottom;

  __device__ static Box read(const float* at, bool centred) {
    const float a = at[0], b = at[1], c = at[2], d = at[3];
    if (centred) return {a - c / 2, b - d / 2, a + c / 2, b + d / 2};
    return {fminf(a, c), fminf(b, d), fmaxf(a, c), fmaxf(b, d)};
  }
  // The products are rounded on their own, not fused into additions, so that a CPU decides close calls the same way.
  __device__ float area() const { return __fmul_rn(right - left, bottom - top); }
  __device__ bool overlaps(const Box& other, float iou_threshold) const {
    const Box common{fmaxf(left, other.left), fmaxf(top, other.top), fminf(right, other.right),
                     fminf(bottom, other.bottom)};
    const float both = common.area(), either = area() + other.area() - both;
    // Few pairs come near the threshold, so this one branch spares most warps the division.
    const bool near =
        (common.right > common.left) & (common.bottom > common.top) & (both >= 0.999f * iou_threshold * either);
    return near && both / either > iou_threshold;
  }
};

// The best score gets the smallest key. NaN fails the threshold.
struct ReadScores {
  const float *scores, *threshold;
  int64_t boxes;

  __device__ uint32_t operator()(int64_t group, int64_t box) const {
    const float score = scores[group * boxes + box];
    return score > *threshold ? ~ascending_key(score) : kBelowThreshold;
  }
};

struct WriteOrder {
  uint32_t* order;
  int64_t boxes;

  __device__ void operator()(int64_t group, int64_t rank, SortEntry<uint32_t> entry) const {
    order[group * boxes + rank] = entry.key == kBelowThreshold ? kBelowThreshold : entry.index;
  }
};

struct Groups {
  int64_t count, classes, boxes;
  int64_t capacity;  // the most boxes that a group can keep
  uint32_t* order;   // [count, boxes]
  Box* kept_boxes;   // [count, capacity]
  uint32_t* kept_indices;
  int64_t *kept, *starts;  // [count]: how many boxes a group keeps, and how many the groups before it do
};

__global__ void __launch_bounds__(kSuppressThreads, 2)
    suppress(Groups groups, const float* boxes, const int64_t* limit, const float* iou_threshold, bool centred) {
  __shared__ Box chunk[kChunk];
  __shared__ ChunkMask rivals[kChunk];  // the earlier boxes of the chunk that overlap each one
  __shared__ uint32_t indices[kChunk], suppressed[kChunk];
  const int mine = threadIdx.x % kChunk, slice = threadIdx.x / kChunk;
  const int64_t group = blockIdx.x;
  const uint32_t* order = groups.order + group * groups.boxes;
  Box* kept_boxes = groups.kept_boxes + group * groups.capacity;
  boxes += group / groups.classes * groups.boxes * 4;
  wait_for_inputs();
  const float threshold = *iou_threshold;
  const int64_t most = *limit < groups.capacity ? *limit : groups.capacity;

  // Every thread works out the same `kept`, so all leave the loop together.
  int64_t kept = 0;
  for (int64_t first = 0; first < groups.boxes && kept < most && order[first] != kBelowThreshold; first += kChunk) {
    if (slice == 0) {
      const uint32_t index = first + mine < groups.boxes ? order[first + mine] : kBelowThreshold;
      indices[mine] = index, suppressed[mine] = index == kBelowThreshold, rivals[mine] = 0;
      chunk[mine] = index == kBelowThreshold ? Box{} : Box::read(boxes + 4 * int64_t(index), centred);
    }
    __syncthreads();

    const Box box = chunk[mine];
    if (indices[mine] != kBelowThreshold) {
      bool overlapped = false;
#pragma unroll 4
      for (int other = slice; other < int(kept); other += kSlices) {
        overlapped |= box.overlaps(kept_boxes[other], threshold);
      }
      if (overlapped) atomicOr(&suppressed[mine], 1u);
      ChunkMask found = 0;
      for (int other = slice; other < mine; other += kSlices) {
        if (box.overlaps(chunk[other], threshold)) found |= ChunkMask(1) << other;
      }
      if (found) atomicOr(&rivals[mine], found);
    }
    __syncthreads();

    ChunkMask chosen = 0;
    for (int i = 0; i < kChunk; ++i) {
      if (!suppressed[i] && !(rivals[i] & chosen)) chosen |= ChunkMask(1) << i;
    }
    const int64_t place = kept + __popcll(chosen & ((ChunkMask(1) << mine) - 1));
    if (slice == 0 && (chosen >> mine & 1) && place < most) {
      kept_boxes[place] = box;
      groups.kept_indices[group * groups.capacity + place] = indices[mine];
    }
    kept += __popcll(chosen);
    if (kept > most) kept = most;
    __syncthreads();
  }
  if (threadIdx.x == 0) groups.kept[group] = kept;
}

struct PlaceGroups {
  Groups groups;
  int64_t* count;

  __device__ int64_t read(int64_t group) const { return groups.kept[group]; }
  __device__ void write(int64_t group, int64_t before, int64_t kept) const {
    groups.starts[group] = before;
    if (group == groups.count - 1) *count = before + kept;
  }
};

// A thread takes one place of one group. The unused places fill the rows from the end, so each row is written once.
__global__ void __launch_bounds__(kWriteThreads) write_rows(Groups groups, int64_t* rows) {
  const int64_t i = blockIdx.x * int64_t(kWriteThreads) + threadIdx.x, total = groups.count * groups.capacity;
  wait_for_inputs();
  if (i >= total) return;
  const int64_t group = i / groups.capacity, place = i % groups.capacity;
  const int64_t start = groups.starts[group], kept = groups.kept[group];
  if (place < kept) {
    int64_t* row = rows + 3 * (start + place);
    row[0] = group / groups.classes, row[1] = group % groups.classes, row[2] = groups.kept_indices[i];
  } else {
    int64_t* row = rows + 3 * (total - 1 - (i - start - kept));
    row[0] = row[1] = row[2] = 0;
  }
}

struct Plan {
  Workspace workspace;
  Groups groups;
  RowSort<uint32_t> sort;
  LineScan<int64_t> scan;

  Plan(const Call& call, void* memory)
      : workspace(memory),
        groups{call.scores.count(0, 2), call.scores.dim(1), call.scores.dim(2)},
        sort(groups.count, groups.boxes, groups.boxes, workspace),
        scan(1, groups.count, 1, false, workspace) {
    const int64_t rows = call.rows.dim(0);
    groups.capacity = rows == 0 ? 0 : rows / groups.count;
    groups.order = workspace.take<uint32_t>(groups.count * groups.boxes);
    groups.kept_boxes = workspace.take<Box>(rows);
    groups.kept_indices = workspace.take<uint32_t>(rows);
    groups.kept = workspace.take<int64_t>(groups.count);
    groups.starts = workspace.take<int64_t>(groups.count);
  }
};

size_t workspace_size(const Call& call) { return Plan(call, nullptr).workspace.used; }

void launch(const Call& call) {
  const int64_t rows = call.rows.dim(0);
  if (rows == 0) return check(cudaMemsetAsync(call.count.data, 0, sizeof(int64_t), call.stream));
  const Plan plan(call, call.workspace);
  const Groups& groups = plan.groups;
  plan.sort.run(ReadScores{call.scores.as<float>(), call.score_threshold.as<float>(), groups.boxes},
                WriteOrder{groups.order, groups.boxes}, call.stream);
  enqueue(suppress, {groups.count, kSuppressThreads}, call.stream, groups, call.boxes.as<float>(),
          call.limit.as<int64_t>(), call.iou_threshold.as<float>(), call.attrs.centred);
  plan.scan.run(PlaceGroups{groups, call.count.as<int64_t>()}, call.stream);
  enqueue(write_rows, {ceil_div(rows, kWriteThreads), kWriteThreads}, call.stream, groups, call.rows.as<int64_t>());
}
