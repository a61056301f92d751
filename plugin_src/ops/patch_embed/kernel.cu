// Patch embedding of any size: an image [B, C, H, W] of type In and a weight [N, C, p, p] give tokens [B, H * W / p^2,
// N].
//
// One kernel lays the patches out as rows in the workspace (im2col), and cuBLASLt multiplies them. Both are bound by
// memory.
#include "gemm/cublaslt.cuh"
#include "layout/strides.cuh"

template <int N>
__global__ void __launch_bounds__(256)
    patches_kernel(const In* image, T* rows, int64_t count, const __grid_constant__ Strides<1> map) {
  wait_for_inputs();
  const int64_t index = blockIdx.x * int64_t(256) + threadIdx.x;
  if (index >= count) return;
  int64_t offset[1];
  map.offsets(index, offset);
  store_global(rows + index * N, convert<T>(load<N>(image + offset[0])));
}

size_t workspace_size(const Call& call) { return Blas::kWorkspace + call.x.count() * sizeof(T); }

void launch(const Call& call) {
  const Tensor &image = call.x, &weight = call.weight, &out = call.out;
  const int64_t patch = weight.dim(-1), width = image.dim(3);
  // A thread moves this many neighbouring pixels of a patch.
  const int run = !aligned(16, image.data) ? 1 : patch % 8 == 0 ? 8 : patch % 2 == 0 ? 2 : 1;
  Strides<1> map;
  map.add_outer_axis(patch / run, {run});
  map.add_outer_axis(patch, {width});
  map.add_outer_axis(image.dim(1), {image.count(2)});
  map.add_outer_axis(width / patch, {patch});
  map.add_outer_axis(image.dim(2) / patch, {patch * width});
  map.add_outer_axis(image.dim(0), {image.count(1)});
  T* rows = reinterpret_cast<T*>(static_cast<char*>(call.workspace) + Blas::kWorkspace);
  const auto kernel = run == 8 ? patches_kernel<8> : run == 2 ? patches_kernel<2> : patches_kernel<1>;
  const int64_t count = image.count() / run;
  enqueue(kernel, {ceil_div(count, 256), 256}, call.stream, image.as<In>(), rows, count, map);
  const BlasGemm<T> problem{rows,  weight.as<T>(), out.as<T>(),      out.rows(), out.dim(-1), weight.count(1),
                            false, true,           call.bias.as<T>()};
  call.created<Blas>().run(problem, kTf32, call.workspace, call.stream);
}
