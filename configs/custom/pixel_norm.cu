// In HWC8 a pixel's channels lie together, padded to a multiple of 8, so a thread takes one pixel. y is x's memory.

__global__ void normalize(T* y, int64_t pixels, int channels, float epsilon) {
  const int64_t pixel = blockIdx.x * int64_t(blockDim.x) + threadIdx.x;
  if (pixel >= pixels) return;
  y += pixel * round_up(channels, 8);
  float squares = 0;
  for (int c = 0; c < channels; ++c) squares += float(y[c]) * float(y[c]);
  const float factor = rsqrtf(squares / channels + epsilon);
  for (int c = 0; c < channels; ++c) y[c] = T(float(y[c]) * factor);
}

void launch(const Call& call) {
  const int channels = call.x.dim(1);
  const int64_t pixels = call.x.count() / channels;
  normalize<<<ceil_div(pixels, 128), 128, 0, call.stream>>>(call.y.as<T>(), pixels, channels, call.attrs.epsilon);
}
