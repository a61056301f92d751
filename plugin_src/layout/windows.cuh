// Swin's index maps between a feature map in row order and its shifted windows or merged patches.
#pragma once

#include "common/device.cuh"

namespace pipeline {

// The map is padded, below and to the right, to whole windows. Then it is shifted.
struct WindowGrid {
  Div32 window, window_tokens, across, width;
  Div64 tokens, padded_tokens;
  uint32_t height, padded_height, padded_width, shift_y, shift_x;

  WindowGrid(int64_t height, int64_t width, int64_t size, int64_t shift)
      : window(size),
        window_tokens(size * size),
        across(ceil_div(width, size)),
        width(width),
        tokens(height * width),
        height(height) {
    const int64_t rows = round_up(height, size), columns = round_up(width, size);
    require(rows * columns <= INT32_MAX, "a feature map has more than 2^31 tokens");
    padded_tokens = rows * columns, padded_height = rows, padded_width = columns;
    shift_y = (shift % rows + rows) % rows, shift_x = (shift % columns + columns) % columns;
  }

  // Returns the map's row for (y, x) of the window in row `down` and column `along` of an image; -1 if that is padding.
  __device__ int64_t row(int64_t image, uint32_t down, uint32_t along, uint32_t y, uint32_t x) const {
    y += down * window.value + shift_y, x += along * window.value + shift_x;
    y = y < padded_height ? y : y - padded_height, x = x < padded_width ? x : x - padded_width;
    return y < height && x < width.value ? image * int64_t(tokens.value) + (y * width.value + x) : -1;
  }

  // Returns the row of the map that a row of the windows comes from, or -1.
  __device__ int64_t map_row(int64_t window_row) const {
    const auto [image, index] = padded_tokens.divide(window_row);
    const auto [which, inside] = window_tokens.divide(index);
    const auto [down, along] = across.divide(which);
    const auto [y, x] = window.divide(inside);
    return row(image, down, along, y, x);
  }

  // The inverse of map_row.
  __device__ int64_t window_row(int64_t map_row) const {
    const auto [image, index] = tokens.divide(map_row);
    const auto [map_y, map_x] = width.divide(index);
    const auto [down, y] = window.divide(map_y < shift_y ? map_y + padded_height - shift_y : map_y - shift_y);
    const auto [along, x] = window.divide(map_x < shift_x ? map_x + padded_width - shift_x : map_x - shift_x);
    return image * padded_tokens.value + ((down * across.value + along) * window_tokens.value + y * window.value + x);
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
