// The first kernel folds the prior and the ignored classes into one row in the workspace. The second takes a warp for
// each row of scores.

__global__ void fold(const T* prior, float* offsets, int classes, Attrs attrs) {
  const int c = blockIdx.x * blockDim.x + threadIdx.x;
  if (c >= classes) return;
  offsets[c] = prior ? float(prior[c]) : 0.f;
  for (int ignored : attrs.ignore) {
    if (ignored == c) offsets[c] = -INFINITY;
  }
}

__global__ void pick(const T* scores, const float* offsets, int32_t* label, float* score, int classes, bool softmax) {
  scores += blockIdx.x * int64_t(classes);
  float top = -INFINITY, sum = 0;
  int best = 0;
  for (int c = threadIdx.x; c < classes; c += 32) {
    if (const float value = float(scores[c]) + offsets[c]; value > top) top = value, best = c;
  }
  for (int step = 16; step > 0; step /= 2) {
    const float rival = __shfl_xor_sync(~0u, top, step);
    const int rival_class = __shfl_xor_sync(~0u, best, step);
    if (rival > top || (rival == top && rival_class < best)) top = rival, best = rival_class;
  }
  for (int c = threadIdx.x; c < classes; c += 32) sum += expf(float(scores[c]) + offsets[c] - top);
  for (int step = 16; step > 0; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
  if (threadIdx.x == 0) label[blockIdx.x] = best, score[blockIdx.x] = 1 / (softmax ? sum : 1 + expf(-top));
}

void launch(const Call& call) {
  const bool softmax = call.attrs.confidence == "softmax";
  require(softmax || call.attrs.confidence == "sigmoid", "confidence must be softmax or sigmoid");
  const int classes = call.scores.dim(1);
  float* offsets = static_cast<float*>(call.workspace);
  fold<<<ceil_div(classes, 256), 256, 0, call.stream>>>(call.prior.as<T>(), offsets, classes, call.attrs);
  pick<<<call.scores.dim(0), 32, 0, call.stream>>>(call.scores.as<T>(), offsets, call.label.as<int32_t>(),
                                                   call.score.as<float>(), classes, softmax);
}
