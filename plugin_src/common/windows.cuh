// Swin's index maps between a feature map in row order and its shifted windows or merged patches.
#pragma once

#include "common/device.cuh"

namespace pipeline {

struct WindowGrid {
  Div32 window, window_tokens, across, width;
  Div64 tokens;
  uint32_t height, shift_y, shift_x;

  WindowGrid(int64_t height, int64_t width, int64_t size, int64_t shift)
      : window(size),
        window_tokens(size * size),
        across(width / size),
        width(width),
        tokens(height * width),
        height(height),
        shift_y((shift % height + height) % height),
        shift_x((shift % width + width) % width) {
    require(height * width <= INT32_MAX, "a feature map has more than 2^31 tokens");
  }

  // The token of the map at (y, x) of the window in row `down` and column `along`.
  __device__ uint32_t token(uint32_t down, uint32_t along, uint32_t y, uint32_t x) const {
    y += down * window.value + shift_y;
    x += along * window.value + shift_x;
    return (y < height ? y : y - height) * width.value + (x < width.value ? x : x - width.value);
  }

  // The row of the map that a row of the windows comes from.
  __device__ int64_t map_row(int64_t window_row) const {
    const uint32_t index = tokens.divide(window_row).remainder;
    const auto [which, inside] = window_tokens.divide(index);
    const auto [down, along] = across.divide(which);
    const auto [y, x] = window.divide(inside);
    return window_row - index + token(down, along, y, x);
  }

  // The inverse of map_row.
  __device__ int64_t window_row(int64_t map_row) const {
    const uint32_t index = tokens.divide(map_row).remainder;
    const auto [map_y, map_x] = width.divide(index);
    const auto [down, y] = window.divide(map_y < shift_y ? map_y + height - shift_y : map_y - shift_y);
    const auto [along, x] = window.divide(map_x < shift_x ? map_x + width.value - shift_x : map_x - shift_x);
    return map_row - index + (down * across.value + along) * window_tokens.value + y * window.value + x;
  }
};

// A merged token is four of the map's, in the order (0, 0), (1, 0), (0, 1), (1, 1) as (y, x).
struct MergeGrid {
  Div64 half_width;

  __device__ int64_t first_row(int64_t merged_row) const {
    const auto [y, x] = half_width.divide(merged_row);
    return 4 * y * half_width.value + 2 * x;
  }
  __device__ int64_t step(int part) const { return part % 2 * 2 * half_width.value + part / 2; }
};

}  // namespace pipeline
